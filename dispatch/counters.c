#include "dispatch/counters.h"

const double histogram_bounds_seconds[HISTOGRAM_BUCKETS] = {0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000};

static void histogram_add(struct histogram *histogram, double seconds)
{
    for (size_t i = 0; i < HISTOGRAM_BUCKETS; i++)
        histogram->up_to_bound[i] += seconds <= histogram_bounds_seconds[i];
    histogram->count++;
    histogram->sum += seconds;
}

void counters_add_sample(struct counters *counters, const struct request_record *record, enum finish finish,
                         uint64_t now)
{
    const struct job *job = record->job;
    counters->samples[finish]++;
    counters->prompt_tokens += record->prompt_tokens;
    counters->output_tokens += record->output_tokens;
    counters->redraws += record->redraws;
    counters->cuts += record->cuts;
    if (job->spec.evaluation) {
        counters->evaluation.samples++;
        counters->evaluation.output_tokens += record->output_tokens;
    }
    histogram_add(&counters->queue_seconds, ns_to_seconds(now - job->arrived_ns - job->run_ns));
    histogram_add(&counters->request_seconds, ns_to_seconds(now - job->arrived_ns));
}

void counters_add_wave(struct counters *counters, const struct wave *wave, const struct wave_summary *summary)
{
    if (wave->evaluation) {
        counters->evaluation.waves += wave->revision == 1;
        return;
    }
    counters->waves += wave->revision == 1;
    counters->last_wave = *summary;
}
