/*
 * Each class of character in a block becomes a 64-bit mask, and strings are found by a prefix XOR of the quotes, as in
 * Langdale and Lemire, "Parsing Gigabytes of JSON per Second" (2019).
 */
#include "base/json_vector.h"

#define BLOCK 64

static size_t skim_bytes(struct json_skim *skim, const char *text, size_t at, size_t end)
{
    struct json_skim s = *skim;
    while (at < end && s.depth) {
        char c = text[at++];
        bool quote = c == '"' && !s.escaped;
        s.escaped = c == '\\' && !s.escaped;
        s.in_string ^= quote;
        if (!s.in_string) {
            s.commas += c == ',' && s.depth == 1;
            s.depth += (size_t)((c | 0x20) == '{') - (size_t)((c | 0x20) == '}');
        }
    }
    *skim = s;
    return at;
}

#ifdef __x86_64__
#include <immintrin.h>

#define VECTORISED __attribute__((target("avx2,bmi,popcnt,pclmul")))

static bool use_vectors;

bool json_use_vectors(bool wanted)
{
    __builtin_cpu_init();
    use_vectors =
        wanted && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("pclmul");
    return use_vectors;
}

__attribute__((constructor)) static void detect_cpu(void)
{
    json_use_vectors(true);
}

/* NOLINTBEGIN(portability-simd-intrinsics): the plain loops stand in elsewhere. */
struct block {
    __m256i low, high;
};

VECTORISED static inline struct block load(const char *text)
{
    return (struct block){_mm256_loadu_si256((const __m256i *)text), _mm256_loadu_si256((const __m256i *)text + 1)};
}

VECTORISED static inline uint64_t bits(__m256i low, __m256i high)
{
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32;
}

VECTORISED static inline uint64_t equal(struct block block, char c)
{
    return bits(_mm256_cmpeq_epi8(block.low, _mm256_set1_epi8(c)), _mm256_cmpeq_epi8(block.high, _mm256_set1_epi8(c)));
}

VECTORISED static inline uint64_t above(struct block block, char c)
{
    return bits(_mm256_cmpgt_epi8(block.low, _mm256_set1_epi8(c)), _mm256_cmpgt_epi8(block.high, _mm256_set1_epi8(c)));
}

/* The characters that follow a backslash which is not itself escaped. *carry is the first of the next block. */
VECTORISED static inline uint64_t find_escaped(uint64_t backslashes, bool *carry)
{
    uint64_t escaped = *carry;
    *carry = false;
    for (backslashes &= ~escaped; backslashes;) {
        uint64_t first = backslashes & -backslashes;
        escaped |= first << 1;
        *carry = first >> 63;
        backslashes &= ~(first | first << 1);
    }
    return escaped;
}

VECTORISED static size_t skim_blocks(struct json_skim *skim, struct str text, size_t at)
{
    struct json_skim s = *skim;
    for (; at + BLOCK <= text.len; at += BLOCK) {
        struct block block = load(text.ptr + at), folded = block; /* in which '[' is '{', and ']' is '}' */
        folded.low |= _mm256_set1_epi8(0x20);
        folded.high |= _mm256_set1_epi8(0x20);
        uint64_t quotes = equal(block, '"') & ~find_escaped(equal(block, '\\'), &s.escaped);
        __m128i parity = _mm_clmulepi64_si128(_mm_cvtsi64_si128((long long)quotes), _mm_set1_epi8(-1), 0);
        uint64_t outside = ~((uint64_t)_mm_cvtsi128_si64(parity) ^ -(uint64_t)s.in_string);
        s.in_string = !(outside >> 63);
        uint64_t opens = equal(folded, '{') & outside, brackets = opens | (equal(folded, '}') & outside);
        uint64_t commas = equal(block, ',') & outside, own = -(uint64_t)(s.depth == 1);
        for (; brackets; brackets &= brackets - 1) {
            uint64_t bracket = brackets & -brackets, before = s.depth;
            s.depth += opens & bracket ? 1 : SIZE_MAX;
            own ^= -bracket & -(uint64_t)(before == 1 || s.depth == 1);
            if (!s.depth) {
                *skim = (struct json_skim){.commas = s.commas + (size_t)__builtin_popcountll(commas & own)};
                return at + (size_t)__builtin_ctzll(bracket) + 1;
            }
        }
        s.commas += (size_t)__builtin_popcountll(commas & own);
    }
    *skim = s;
    return at;
}

VECTORISED static size_t skip_id_blocks(struct str text, size_t at, size_t *count)
{
    while (at + BLOCK < text.len) {
        struct block block = load(text.ptr + at);
        uint64_t digits = above(block, '0' - 1) & ~above(block, '9'), commas = equal(block, ',') & digits << 1;
        uint64_t leading_zeros = equal(block, '0') & ~(digits << 1) & digits >> 1;
        uint64_t wrong = ~(digits | commas | (equal(block, ' ') & commas << 1)) | leading_zeros;
        commas &= (wrong & -wrong) - 1;
        if (!commas)
            break;
        *count += (size_t)__builtin_popcountll(commas);
        at += BLOCK - (size_t)__builtin_clzll(commas);
        at += text.ptr[at] == ' ';
    }
    return at;
}
/* NOLINTEND(portability-simd-intrinsics) */

size_t json_skim(struct json_skim *skim, struct str text, size_t at)
{
    return skim_bytes(skim, text.ptr, use_vectors ? skim_blocks(skim, text, at) : at, text.len);
}

size_t json_skip_ids(struct str text, size_t at, size_t *count)
{
    return use_vectors ? skip_id_blocks(text, at, count) : at;
}

#else

bool json_use_vectors(bool wanted)
{
    (void)wanted;
    return false;
}

size_t json_skim(struct json_skim *skim, struct str text, size_t at)
{
    return skim_bytes(skim, text.ptr, at, text.len);
}

size_t json_skip_ids(struct str text, size_t at, size_t *count)
{
    (void)text, (void)count;
    return at;
}

#endif
