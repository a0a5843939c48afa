/* The messages of a simulated SGLang's own route, /generate. */
#include "sim/engine/replies_sglang.h"

#include "base/json/write.h"

/* Once a choice has ended, its label is that of its last token, which need not be the engine's present one. */
void sim_put_sglang_versions(struct buf *out, const struct sim_choice *choice)
{
    struct str last = STR_NONE;
    if (choice->finish && choice->spans_end == sim_output_count(choice))
        for (struct str rest = buf_str(&choice->spans); json_next(&rest, NULL, &last);)
            continue;
    if (last.ptr)
        json_put_raw(out, "weight_version", json_get(last, "version"));
    else
        json_put_text(out, "weight_version", choice->generation->engine->label);
    if (choice->finish)
        sim_put_spans(out, choice);
}

static void put_sglang_finish(struct buf *out, const struct sim_view *view)
{
    enum finish finish = view->choice->finish;
    json_key(out, "finish_reason");
    if (finish == FINISH_LENGTH)
        buf_printf(out, "{\"type\":\"length\",\"length\":%u,\"ignored_stop\":null}", view->to);
    else if (view->choice->left_queue)
        buf_add_text(out, "{\"type\":\"abort\",\"message\":\"Abort in waiting queue\"}");
    else if (finish == FINISH_ABORT)
        buf_add_text(out, "{\"type\":\"abort\",\"message\":\"Aborted\",\"status_code\":null,\"err_type\":null}");
    else if (finish)
        buf_printf(out, "{\"type\":\"stop\",\"matched\":%u}", view->choice->stop_token);
    else
        buf_add_text(out, "null");
}

/* The cache is taken to hold whatever part of the prompt an earlier call has generated. */
static void put_sglang_counts(struct buf *out, const struct sim_choice *choice)
{
    json_put_int(out, "prompt_tokens", choice->prompt_tokens);
    buf_add_text(out, ",\"num_retractions\":0,\"reasoning_tokens\":0,\"dp_rank\":null");
    json_put_int(out, "cached_tokens", choice->sample.done);
    if (choice->sample.done)
        buf_printf(out, ",\"cached_tokens_details\":{\"device\":%u,\"host\":0}", choice->sample.done);
    else
        sim_put_nulls(out, "cached_tokens_details");
}

void sim_put_sglang_message(struct buf *out, const struct sim_view *view)
{
    const struct sim_generation *generation = view->choice->generation;
    json_open_object(out, NULL);
    json_put_str(out, "text", view->text);
    sim_put_output_ids(out, "output_ids", view);
    json_open_object(out, "meta_info");
    json_put_text(out, "id", generation->id);
    put_sglang_finish(out, view);
    sim_put_sglang_versions(out, view->choice);
    if (!view->choice->left_queue)
        put_sglang_counts(out, view->choice);
    if (view->choice->finish)
        json_put_int(out, "e2e_latency", 0); /* The same request gives the same bytes. */
    if (json_is_true(json_get(body_get(view->body, BODY_ROOT), "return_logprob")) && view->to) {
        json_put_raw(out, "input_token_logprobs", STR("[]"));
        json_open_array(out, "output_token_logprobs");
        for (uint32_t i = view->from; i < view->to; i++) {
            json_key(out, NULL);
            buf_printf(out, "[%g,%u,null]", sim_logprob(sim_output(view->choice)[i]), sim_output(view->choice)[i]);
        }
        json_close_array(out);
        json_put_int(out, "output_token_logprobs_length", view->to);
    }
    json_put_int(out, "completion_tokens", view->to);
    if (json_is_true(body_get(view->body, BODY_RETURN_EXPERTS)) && view->choice->finish)
        sim_put_experts(out, view, body_get(view->body, BODY_EXPERTS_START));
    json_close_object(out);
    if (view->body->streamed && (generation->choice_count > 1 || view->body->batched))
        json_put_int(out, "index", view->choice - generation->choices);
    json_close_object(out);
}
