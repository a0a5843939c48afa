#include "protocol/text_join.h"

#include "base/json/json.h"

#define REPLACEMENT "\xef\xbf\xbd" /* U+FFFD */
#define ANCHOR_BYTES 24
#define LONGEST_SPECIAL_BYTES 64

void text_join_free(struct text_join *text_join)
{
    buf_free(&text_join->text);
    buf_free(&text_join->withheld);
}

void text_join_copy(const struct text_join *text_join, struct text_join *copy)
{
    *copy = *text_join;
    copy->text = copy->withheld = (struct buf){0};
    buf_add_str(&copy->text, buf_str(&text_join->text));
    buf_add_str(&copy->withheld, buf_str(&text_join->withheld));
}

bool text_ends_inside_character(struct str text)
{
    return str_skip_end(&text, REPLACEMENT);
}

void text_join_add(struct text_join *text_join, struct str value)
{
    json_decode(value, text_join->open ? &text_join->withheld : &text_join->text);
}

/* What `whole` has after `known`. Absent if the two cannot be lined up. */
static struct str beyond(struct str known, struct str whole)
{
    /* SentencePiece drops a space at the start of whatever it decodes. */
    for (int dropped = 0; dropped < 2; dropped++) {
        if (whole.len >= known.len && str_equal(str_slice(whole, 0, known.len), known))
            return str_slice(whole, known.len, whole.len);
        if (!str_skip(&known, " "))
            break;
    }
    /* vLLM's /detokenize cannot skip special tokens, so go by where the known text's end last appears. */
    for (size_t length = MIN(known.len, ANCHOR_BYTES); length; length /= 2) {
        struct str anchor = str_slice(known, known.len - length, known.len);
        for (size_t end = whole.len; end >= length; end--)
            if (str_equal(str_slice(whole, end - length, end), anchor))
                return str_slice(whole, end, whole.len);
    }
    return STR_NONE;
}

static size_t leading_spaces(struct str text)
{
    size_t count = 0;
    while (count < text.len && text.ptr[count] == ' ')
        count++;
    return count;
}

/* The length of the word in angle or square brackets at the front of `text`, or 0. Special tokens are spelled so. */
static size_t bracketed_length(struct str text)
{
    const char *closing = text.ptr[0] == '<'   ? memchr(text.ptr, '>', MIN(text.len, LONGEST_SPECIAL_BYTES))
                          : text.ptr[0] == '[' ? memchr(text.ptr, ']', MIN(text.len, LONGEST_SPECIAL_BYTES))
                                               : NULL;
    size_t length = closing ? (size_t)(closing - text.ptr) + 1 : 0;
    return length && !memchr(text.ptr + 1, text.ptr[0], length - 1) ? length : 0;
}

/* vLLM's /detokenize cannot skip special tokens. Its own text, wrong only at the start, shows which ones it skips. */
static void add_without_skipped_specials(struct buf *out, struct str text, struct str own)
{
    while (text.len) {
        size_t length = bracketed_length(text);
        struct str word = str_slice(text, 0, length);
        if (!length || memmem(word.ptr, word.len, REPLACEMENT, 3) || memmem(own.ptr, own.len, word.ptr, word.len)) {
            buf_add_char(out, text.ptr[0]);
            length = 1;
        }
        text = str_slice(text, length, text.len);
    }
}

/* vLLM holds an unfinished character back even across the special tokens that follow it. */
static struct str without_final_specials(struct str text)
{
    for (size_t start = text.len; start && text.len - start < LONGEST_SPECIAL_BYTES; start--)
        if (bracketed_length(str_slice(text, start - 1, text.len)) == text.len - start + 1)
            text.len = start - 1;
    return text;
}

static void repair(struct text_join *text_join, struct str detokenised)
{
    struct str known = str_slice(buf_str(&text_join->text), text_join->window_text_at, text_join->text.len);
    struct str added = detokenised.ptr ? beyond(known, detokenised) : STR_NONE;
    size_t spaces = leading_spaces(added);
    if (text_join->withheld_begins_right && !known.len && spaces < added.len &&
        spaces < leading_spaces(buf_str(&text_join->withheld)))
        buf_add_char(&text_join->text, ' '); /* SentencePiece has dropped it. */
    text_join->unrepaired |= !added.ptr;
    if (added.ptr && !text_join->withheld_begins_right)
        add_without_skipped_specials(&text_join->text, added, buf_str(&text_join->withheld));
    else
        buf_add_str(&text_join->text, added.ptr ? added : buf_str(&text_join->withheld));
    text_join->withheld.len = 0;
    text_join->withheld_begins_right = false;
}

void text_join_close(struct text_join *text_join, struct str value, struct str detokenised, bool whole_characters,
                     size_t ids_end)
{
    size_t before = text_join->text.len;
    text_join_add(text_join, value);
    if (text_join->open && !text_join->doubted)
        repair(text_join, detokenised);
    text_join->open =
        whole_characters && (text_join->doubted || text_ends_inside_character(without_final_specials(detokenised)));
    text_join->doubted = false;
    while (whole_characters &&
           text_ends_inside_character(str_slice(buf_str(&text_join->text), before, text_join->text.len))) {
        text_join->text.len -= 3;
        text_join->open = true;
    }
    if (!text_join->open) {
        text_join->window_text_at = text_join->text.len;
        text_join->window_ids_at = ids_end;
    }
}

void text_join_doubt(struct text_join *text_join, bool may_ask_again)
{
    text_join->doubted = may_ask_again;
    text_join->unrepaired |= !may_ask_again;
}

void text_join_distrust(struct text_join *text_join)
{
    text_join->withheld_begins_right |= !text_join->open;
    text_join->open = true;
}

void text_join_break(struct text_join *text_join)
{
    text_join->open = true;
    text_join->withheld_begins_right = false;
}
