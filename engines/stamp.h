/*
 * How an engine shows which weights it holds. Its stamp is any text that changes when its weights do. A stamp that is
 * a version which someone gave the engine is a label.
 */
#pragma once

#include "engines/engine.h"

/* Copies a JSON string or number as text that is fit for a header. Any other value gives an empty text. */
void stamp_copy(struct str value, char *text, size_t size);

/* Takes a JSON value as the stamp that the engine shows now. */
void stamp_see(struct engine *engine, struct str value);

/* The first fills in the call that shows the engine's label. The second finds the label in that call's answer. */
void label_ask(struct engine *engine, struct admin_call *call);
struct str label_in(const struct engine *engine, struct str json);

/* Fills in the call that labels an engine. Both engines take it, and a release that lacks the route goes without. */
void label_give(struct admin_call *call, const char *label);

/* These take the label in that answer as the engine's stamp, and note its model's name if that is there too. */
void label_read(struct engine *engine, struct str json);
enum step_verdict step_read_label(const struct step_context *context);

/* Whether it has several API processes, of which only the one that took an update has changed its label. */
bool label_is_per_process(const struct engine *engine);

/* The route to which "{}" is posted to close an update that is open. */
const char *close_update_route(const struct engine *engine);
