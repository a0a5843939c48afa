#include "base/base64.h"

static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void base64_encode(struct str bytes, struct buf *out)
{
    char *to = buf_reserve(out, (bytes.len + 2) / 3 * 4);
    for (size_t at = 0; at < bytes.len; at += 3) {
        size_t count = MIN(bytes.len - at, 3);
        uint32_t group = 0;
        for (size_t i = 0; i < 3; i++)
            group = group << 8 | (i < count ? (unsigned char)bytes.ptr[at + i] : 0);
        for (size_t i = 0; i < 4; i++)
            *to++ = i <= count ? alphabet[group >> (18 - 6 * i) & 63] : '=';
    }
    out->len = (size_t)(to - out->ptr);
}

bool base64_decode(struct str text, struct buf *out)
{
    uint8_t values[256] = {0}; /* Each is one more than its digit's value. */
    for (size_t i = 0; i < 64; i++)
        values[(unsigned char)alphabet[i]] = (uint8_t)(i + 1);
    while (text.len && text.ptr[text.len - 1] == '=')
        text.len--;
    char *to = buf_reserve(out, text.len);
    uint32_t bits = 0, count = 0;
    for (size_t at = 0; at < text.len; at++) {
        uint32_t value = values[(unsigned char)text.ptr[at]];
        if (!value)
            return false;
        bits = bits << 6 | (value - 1);
        if ((count += 6) >= 8)
            *to++ = (char)(bits >> (count -= 8));
    }
    out->len = (size_t)(to - out->ptr);
    return true;
}
