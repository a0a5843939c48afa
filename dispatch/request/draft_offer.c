#include "dispatch/request/draft_offer.h"

void draft_offer(struct call *call)
{
    struct sample *sample = call->sample;
    struct draft_sampler *sampler = &sample->request->daemon->tracer.drafts;
    const struct reply *reply = &call->reply;
    bool ends = (reply->finish == FINISH_STOP || reply->finish == FINISH_LENGTH) && !piece_is_cut(call);
    bool has_all_ids = reply->at[reply_ids_field(reply)].end && (sample->joiner || !call->streaming);
    bool is_training = !sample->job.group->wave->evaluation && !job_is_scoring(&sample->job);
    if (!ends || !has_all_ids || !is_training || !draft_sampler_has_room(sampler))
        return;
    draft_sampler_take(sampler, (struct finished_output){
                                    .prompt = json_elements(sample->prompt_is_ids ? sample->prompt
                                                                                  : reply_get(reply, REPLY_PROMPT_IDS)),
                                    .front = sample->joiner ? buf_str(&sample_joiner(sample)->ids) : STR_NONE,
                                    .back = json_elements(reply_get(reply, reply_ids_field(reply)))});
}
