#include "cli/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct finding {
    enum finding_level level;
    char *text;
    const char *fix;
    struct buf engines;
    size_t engine_count;
};

static struct finding *find_or_add(struct findings *findings, enum finding_level level, const char *text)
{
    for (size_t at = 0; at < findings->list.len; at += sizeof(struct finding)) {
        struct finding *finding = (struct finding *)(findings->list.ptr + at);
        if (finding->level == level && strcmp(finding->text, text) == 0)
            return finding;
    }
    findings->counts[level]++;
    buf_add(&findings->list, &(struct finding){.level = level, .text = mem_strdup(text)}, sizeof(struct finding));
    return (struct finding *)(findings->list.ptr + findings->list.len) - 1;
}

void findings_add(struct findings *findings, enum finding_level level, const char *fix, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    struct finding *finding = find_or_add(findings, level, text);
    finding->fix = fix;
    if (findings->engine) {
        buf_add_listed(&finding->engines, findings->engine);
        finding->engine_count++;
    }
}

static void add_line(struct buf *out, const char *label, const char *lead, const char *text)
{
    buf_printf(out, "  %-6s%s", label, lead);
    buf_add_printable(out, str_from(text));
    buf_add_char(out, '\n');
}

void findings_print_section(struct findings *findings, const char *title)
{
    static const char *const labels[] = {"ok", "note", "warn", "FAIL"};
    struct finding *list = (struct finding *)findings->list.ptr;
    size_t count = findings->list.len / sizeof *list;
    struct buf out = {0};
    for (enum finding_level level = 0; level < FINDING_LEVELS; level++) {
        for (size_t i = 0; i < count; i++) {
            if (list[i].level != level)
                continue;
            add_line(&out, labels[level], "", list[i].text);
            if (list[i].engine_count > 1 && list[i].engine_count == findings->engine_count)
                buf_printf(&out, "        on:  all %zu engines\n", list[i].engine_count);
            else if (list[i].engine_count)
                add_line(&out, "", "on:  ", buf_text(&list[i].engines));
            if (list[i].fix)
                add_line(&out, "", "fix: ", list[i].fix);
            free(list[i].text);
            buf_free(&list[i].engines);
        }
    }
    printf("%s\n%s\n", title, buf_text(&out));
    fflush(stdout);
    buf_free(&out);
    buf_free(&findings->list);
}
