/* Rows of the table in config.c. */
{"version", NULL, &setting_text, AT(push.version), FOR_PUSH, .flag_only = true,
 .help = "The version that the weights get. It must be given."},
{"mode", "drain", &setting_text, AT(push.mode), FOR_PUSH, .flag_only = true,
 .help = "What becomes of running requests: a mode of the sync."},
#define SENDER_AT(field) AT(push.sender.field)
#define FOR_SENDING FOR_PUSH
#define FOR_LOADING (FOR_PUSH | FOR_DOCTOR)
#include "sync/sender/settings.inc"
