/*
 * The presets that were fitted to whole servers, against a few of the measurements. Those are rows of
 * silicon_sample.csv in NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0), in which a fixed number of equal requests
 * run.
 */
#include "base/settings.h"
#include "sim/model.h"
#include "tests/unit/test.h"

#define MOST_REQUESTS 128

static const struct measurement {
    const char *preset;
    uint32_t input_tokens, output_tokens, requests;
    double first_token_ms, later_token_ms, tolerance;
} measurements[] = {
    {"qwen3-32b-tp4-vllm", 1024, 128, 8, 126.1, 11.76, 0.03},
    {"qwen3-32b-tp4-vllm", 1024, 1024, 128, 413, 25.63, 0.03},
    {"qwen3-32b-tp4-vllm", 4096, 128, 8, 419.16, 16.46, 0.03},
    {"qwen3-32b-tp4-vllm", 4096, 1024, 128, 1354.66, 46.41, 0.03},
    {"qwen3-32b-tp4-sglang", 1024, 128, 16, 492.76, 10.55, 0.03},
    {"qwen3-32b-tp4-sglang", 2048, 256, 64, 2316.62, 22.4, 0.03},
    {"qwen3-32b-tp4-sglang", 4096, 512, 128, 7381.11, 45.8, 0.03},
    {"llama3.1-70b-h200-tp4", 1024, 1024, 4, 90.58, 9.85, 0.11},
    {"llama3.1-70b-h200-tp4", 1024, 8192, 16, 135.84, 11.29, 0.11},
    {"llama3.1-70b-h200-tp4", 8192, 1024, 64, 1817.47, 46.11, 0.11},
    {"minimax-m2.5-h200-tp4", 1024, 1024, 4, 89.85, 12.38, 0.07},
    {"minimax-m2.5-h200-tp4", 1024, 8192, 16, 122.61, 15.97, 0.07},
    {"minimax-m2.5-h200-tp4", 8192, 1024, 64, 1257.14, 44.78, 0.07},
};

/* In the life of one request, the replica prefills as many as run at once, and makes a step for each of its tokens. */
static double simulated_ms(const struct measurement *row)
{
    int preset = choice_find(hardware_preset_name, str_from(row->preset));
    require(preset >= 0);
    struct model model;
    struct sequence sequences[MOST_REQUESTS];
    model_init(&model, hardware_preset(preset));
    for (uint32_t i = 0; i < row->requests; i++) {
        sequences[i] = (struct sequence){.prompt_tokens = row->input_tokens, .wanted_tokens = row->output_tokens};
        model_add(&model, &sequences[i]);
    }
    while (isfinite(model_next_event(&model)))
        model_advance(&model, model_next_event(&model));
    double ms = model.now * 1e3;
    model_free(&model);
    return ms;
}

TEST(a_request_lives_as_long_as_on_the_measured_server)
{
    for (size_t i = 0; i < COUNT_OF(measurements); i++) {
        const struct measurement *row = &measurements[i];
        double measured_ms = row->first_token_ms + (row->output_tokens - 1) * row->later_token_ms;
        assert_near(simulated_ms(row), measured_ms, row->tolerance * measured_ms);
    }
}

RUN_TESTS(cmocka_unit_test(a_request_lives_as_long_as_on_the_measured_server))
