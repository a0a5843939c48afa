#include "base/log.h"
#include "cli/commands.h"
#include "net/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int command_trace(struct config *config)
{
    struct error error;
    struct reader *reader =
        config->trace.input ? reader_open_file(config->trace.input, &error) : reader_open(&config->store, &error);
    if (!reader) {
        log_error("%s", error.text);
        return EXIT_FAILURE;
    }
    int fd = config->trace.output ? open(config->trace.output, O_WRONLY | O_CREAT | O_TRUNC, 0666) : STDOUT_FILENO;
    struct dump *dump = dump_new(reader, &config->trace.query);
    struct buf piece = {0};
    enum dump_progress progress;
    do {
        piece.len = 0;
        progress = dump_next(dump, &piece, &error);
        if (!write_all(fd, buf_str(&piece))) {
            error_set(&error, "cannot write the dump: %s", strerror(errno));
            progress = DUMP_FAILED;
        }
    } while (progress == DUMP_MORE);
    if (progress == DUMP_FAILED)
        log_error("%s", error.text);
    buf_free(&piece);
    dump_free(dump);
    reader_close(reader);
    return progress == DUMP_DONE ? EXIT_SUCCESS : EXIT_FAILURE;
}
