/* Reads documents, each after its length, and answers each with the scanner's verdict and its value as msgpack. */
#include "base/json/json.h"
#include "trace/transcode.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    json_use_vectors(argc < 2 || strcmp(argv[1], "plain") != 0);
    struct buf text = {0}, packed = {0};
    for (uint32_t length; fread(&length, sizeof length, 1, stdin) == 1;) {
        struct str value = json_parse(
            (struct str){buf_reserve(&text, length), fread(buf_reserve(&text, length), 1, length, stdin)}, NULL);
        packed.len = 0;
        buf_add_char(&packed, (char)(value.ptr ? 0x91 : 0x90)); /* a list of the value, or an empty one */
        if (value.ptr)
            json_to_msgpack(value, &packed);
        fwrite(packed.ptr, 1, packed.len, stdout);
    }
    buf_free(&text);
    buf_free(&packed);
    return 0;
}
