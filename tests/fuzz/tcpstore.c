/* Two clients of the TCPStore, taking turns. Whatever they do, a third still reads the sealed id. */
#include "sync/sender/tcpstore_protocol.h"
#include "tests/fuzz/fuzz.h"

#define VALIDATE "\x00\xce\xf7\x85\x3c"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text;
    size_t piece = take_choice(data, size, &text) + 1;
    struct tcpstore_table table = {0};
    struct tcpstore_session sessions[3] = {0};
    bool open[] = {true, true};
    tcpstore_table_seal(&table, STR("/id"), STR("sealed"));
    for (size_t at = 0; at < text.len; at += piece) {
        for (size_t i = 0; i < COUNT_OF(open); i++) {
            buf_add_str(&sessions[i].in, str_slice(text, at, MIN(at + piece, text.len)));
            open[i] = open[i] && tcpstore_serve(&table, &sessions[i]);
            sessions[i].out.len = 0;
        }
    }
    buf_add_str(&sessions[2].in, STR(VALIDATE "\x03\x03\0\0\0\0\0\0\0/id"));
    bool served = tcpstore_serve(&table, &sessions[2]);
    assert(served && str_equal(buf_str(&sessions[2].out), STR("\x06\0\0\0\0\0\0\0sealed")));
    for (size_t i = 0; i < COUNT_OF(sessions); i++)
        tcpstore_session_free(&sessions[i]);
    tcpstore_table_free(&table);
    return 0;
}
