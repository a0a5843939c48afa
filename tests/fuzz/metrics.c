/* The engines' Prometheus text. */
#include "protocol/prometheus.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct series series;
    for (struct str rest = {(const char *)data, size}; prometheus_next(&rest, "vllm:", &series);) {
        series_value(&series);
        assert(str_starts(series.name, "vllm:") && series_label(&series, "engine").len <= series.labels.len);
    }
    return 0;
}
