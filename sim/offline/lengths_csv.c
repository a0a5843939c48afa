/* Lengths in a CSV file, as pandas, R and spreadsheets write them. What could be read in two ways is refused. */
#include "base/buf.h"
#include "sim/offline/load.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define MAX_CELLS 1024
#define SEPARATORS ",;\t|"

enum column { WAVE, GROUP, SAMPLE, TURN, PROMPT, OUTPUT, PREDICTED, LIMIT, TOOL, EVALUATION, EPISODE, COLUMNS };

static const char *const column_names[] = {"wave",          "group",         "sample",           "turn",
                                           "prompt_tokens", "output_tokens", "predicted_tokens", "max_tokens",
                                           "tool_seconds",  "evaluation",    "episode"};

struct table {
    struct str rest;
    char separator;
    uint64_t line, next_line;
    bool unclosed; /* A quote is never closed. */
    struct str cells[MAX_CELLS];
    size_t cell_count, header_count;
    int at[COLUMNS]; /* -1 if absent */
};

static struct str trim(struct str cell)
{
    for (size_t before = SIZE_MAX; cell.len < before;) {
        before = cell.len;
        cell = str_trim(cell);
        str_skip(&cell, "\xc2\xa0");
        if (cell.len >= 2 && memcmp(cell.ptr + cell.len - 2, "\xc2\xa0", 2) == 0)
            cell.len -= 2;
    }
    return cell;
}

/* Leaves the separator or the line's end at the front of the rest. Doubled quotes stay doubled. */
static struct str next_cell(struct table *table)
{
    struct str text = table->rest, cell = STR_NONE;
    size_t at = 0;
    while (at < text.len && text.ptr[at] == ' ')
        at++;
    if (at < text.len && text.ptr[at] == '"') {
        size_t start = ++at;
        for (; at < text.len; at++) {
            table->next_line += text.ptr[at] == '\n';
            if (text.ptr[at] == '"' && (at + 1 == text.len || text.ptr[at + 1] != '"'))
                break;
            at += text.ptr[at] == '"';
        }
        table->unclosed = at == text.len;
        cell = str_slice(text, start, at);
    }
    while (at < text.len && text.ptr[at] != table->separator && text.ptr[at] != '\n' && text.ptr[at] != '\r')
        at++;
    table->rest = str_slice(text, at, text.len);
    return trim(cell.ptr ? cell : str_slice(text, 0, at));
}

/* Empty cells at the end of a row are not counted. */
static bool next_row(struct table *table)
{
    if (!table->rest.len)
        return false;
    table->line = ++table->next_line;
    table->cell_count = 0;
    size_t count = 0;
    do {
        struct str cell = next_cell(table);
        if (count < MAX_CELLS)
            table->cells[count++] = cell;
        if (cell.len)
            table->cell_count = count;
    } while (str_skip(&table->rest, (char[]){table->separator, 0}));
    while (str_starts(table->rest, "\r\r\n")) /* Python's csv module on Windows */
        str_skip(&table->rest, "\r");
    str_skip(&table->rest, "\r");
    str_skip(&table->rest, "\n");
    return true;
}

/* "Output Tokens" and "outputTokens" both name output_tokens. */
static bool names(struct str cell, const char *name)
{
    for (size_t i = 0; i < cell.len; i++) {
        if (!isalnum((unsigned char)cell.ptr[i]))
            continue;
        name += *name == '_';
        if (tolower((unsigned char)cell.ptr[i]) != *name++)
            return false;
    }
    return !*name;
}

static bool is_header(const struct table *table)
{
    for (size_t i = 0; i < table->cell_count; i++)
        if (names(table->cells[i], column_names[OUTPUT]))
            return true;
    return false;
}

/* Passes over titles and notes. The separator is the one that gives the header the most cells. */
static bool find_header(struct table *table, struct str text, struct error *error)
{
    struct table best = {0};
    for (const char *separator = SEPARATORS; *separator; separator++) {
        *table = (struct table){.rest = text, .separator = *separator};
        while (next_row(table) && !(best.line && table->line > best.line)) {
            if (is_header(table)) {
                if (table->line < best.line || table->cell_count > best.cell_count)
                    best = *table;
                break;
            }
        }
    }
    if (!best.line)
        return FAIL(error, "no row names an `output_tokens` column; the header should be like "
                           "wave,group,sample,prompt_tokens,output_tokens");
    *table = best;
    table->header_count = table->cell_count;
    for (int column = 0; column < COLUMNS; column++) {
        table->at[column] = -1;
        for (size_t i = 0; i < table->cell_count; i++) {
            if (!names(table->cells[i], column_names[column]))
                continue;
            if (table->at[column] >= 0)
                return FAIL(error, "line %" PRIu64 ": two columns are named `%s`", table->line, column_names[column]);
            table->at[column] = (int)i;
        }
    }
    if (table->at[TURN] < 0 || table->at[SAMPLE] >= 0) /* Elsewhere `episode` often counts passes over the data. */
        table->at[EPISODE] = -1;
    if (table->at[TURN] >= 0 && table->at[SAMPLE] < 0 && table->at[EPISODE] < 0)
        return FAIL(error, "a `turn` column needs a `sample` or `episode` column, to say which turns belong together");
    return true;
}

static struct str cell_of(const struct table *table, enum column column)
{
    int at = table->at[column];
    return at >= 0 && (size_t)at < table->cell_count ? table->cells[at] : STR("");
}

static bool is_missing(struct str cell)
{
    static const char *const words[] = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (str_is_nocase(cell, words[i]))
            return true;
    return false;
}

static size_t take_digits(struct str *text, struct buf *out)
{
    size_t count = 0;
    for (; count < text->len && isdigit((unsigned char)text->ptr[count]); count++)
        buf_add_char(out, text->ptr[count]);
    *text = str_slice(*text, count, text->len);
    return count;
}

/*
 * Tokens are whole, so a mark before three digits groups thousands: 1,234 or 1.234 or 1 234. But 12.000 is also how a
 * float is printed, and is refused.
 */
static const char *parse_number(struct str text, double *value)
{
    static const char *const marks[] = {",", ".", " ", "'", "\xc2\xa0", "\xe2\x80\xaf", "\xe2\x80\x99", "\xa0"};
    struct buf plain = {0};
    str_skip(&text, "+");
    size_t leading = take_digits(&text, &plain);
    bool unclear = leading && leading <= 3 && plain.ptr[0] != '0' && str_is(text, ".000");
    for (size_t i = 0; leading && leading <= 3 && plain.ptr[0] != '0' && plain.len == leading && i < COUNT_OF(marks);
         i++) {
        for (struct str rest = text; str_skip(&rest, marks[i]); text = rest) {
            size_t kept = plain.len;
            if (take_digits(&rest, &plain) != 3 || str_starts_nocase(rest, "e")) {
                plain.len = kept;
                break;
            }
        }
    }
    if (str_skip(&text, ",") || str_skip(&text, "."))
        buf_add_char(&plain, '.');
    buf_add_str(&plain, text);
    bool parsed = leading && str_to_double(buf_str(&plain), value);
    buf_free(&plain);
    if (unclear)
        return "could hold a decimal point or a thousands mark; write plain digits";
    return parsed && *value <= INPUT_MAX_TOKENS ? NULL : "is not a number from 0 to 2000000";
}

/* A comma is a decimal mark, but 1,234 is taken for one only between semicolons, as such locales write a table. */
static const char *parse_seconds(struct str text, char separator, double *seconds)
{
    char *plain = str_dup(text), *comma = strchr(plain, ',');
    bool unclear = comma && separator != ';' && plain[0] != '0' && comma - plain <= 3 && strlen(comma) == 4;
    if (comma)
        *comma = '.';
    bool parsed = strlen(plain) == text.len && str_to_double(str_from(plain), seconds);
    free(plain);
    if (!parsed || !(*seconds >= 0 && *seconds <= INPUT_MAX_TOOL_SECONDS))
        return "is not a number from 0 to 86400 in plain digits, such as 1250.5";
    return unclear ? "could hold a decimal comma or a thousands mark; write it with a decimal point" : NULL;
}

static bool read_tool_time(const struct table *table, struct turn *turn, struct error *error)
{
    struct str cell = cell_of(table, TOOL);
    double seconds = 0;
    turn->has_tool_time = !is_missing(cell);
    const char *problem = turn->has_tool_time ? parse_seconds(cell, table->separator, &seconds) : NULL;
    if (problem)
        return FAIL(error, "line %" PRIu64 ": tool_seconds \"%.*s\" %s", table->line, STR_ARG(cell), problem);
    turn->tool_ns = (uint64_t)(seconds * SECOND);
    return true;
}

static bool read_evaluation(const struct table *table, struct turn *turn, struct error *error)
{
    static const char *const words[] = {"false", "true", "no", "yes", "0", "1", "0.0", "1.0"};
    struct str cell = cell_of(table, EVALUATION);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (str_is_nocase(cell, words[i])) {
            turn->evaluation = i % 2;
            return true;
        }
    }
    return is_missing(cell) ||
           FAIL(error,
                "line %" PRIu64
                ": evaluation \"%.*s\" is neither true nor false; rename a column that means something else",
                table->line, STR_ARG(cell));
}

/* In a dump, a request that is part of no episode has neither an episode nor a turn. */
static bool is_turn(const struct table *table)
{
    return table->at[TURN] >= 0 && (table->at[SAMPLE] >= 0 || !is_missing(cell_of(table, EPISODE)));
}

static bool read_count(const struct table *table, enum column column, uint32_t *count, struct error *error)
{
    struct str cell = cell_of(table, column);
    double value = 0;
    const char *problem = NULL;
    if (is_missing(cell))
        problem = column == OUTPUT || (column == TURN && is_turn(table)) ? "has no value; remove the row" : NULL;
    else if (column == PREDICTED && str_to_double(cell, &value) && value >= 0 && value <= INPUT_MAX_TOKENS)
        value = ceil(value); /* the one column that may well hold fractions */
    else if (!(problem = parse_number(cell, &value)) && value != floor(value))
        problem = "is not a whole number";
    if (problem)
        return FAIL(error, "line %" PRIu64 ": %s \"%.*s\" %s", table->line, column_names[column], STR_ARG(cell),
                    problem);
    *count = (uint32_t)value;
    return true;
}

/* Waves are all numbers or all names, so that a damaged cell cannot pass for a wave of its own. */
static bool read_wave(struct input *input, const struct table *table, struct turn *turn, struct error *error)
{
    struct str cell = table->at[WAVE] < 0 ? STR("0") : cell_of(table, WAVE);
    double number;
    bool numbered = str_to_double(cell, &number) && isfinite(number);
    char *name = numbered ? mem_printf("%.15g", number) : str_dup(cell);
    turn->wave = input_label(input, str_from(name), WAVE);
    free(name);
    const char *first = input->turns.count ? input->turns.items->wave->text : turn->wave->text;
    if (numbered != (str_to_double(str_from(first), &number) && isfinite(number)))
        return FAIL(error,
                    "line %" PRIu64 ": wave \"%.*s\" follows wave \"%.100s\"; use numbers for all, or names for all",
                    table->line, STR_ARG(cell), first);
    return true;
}

static bool read_row(struct input *input, const struct table *table, struct error *error)
{
    if (table->unclosed)
        return FAIL(error, "line %" PRIu64 ": a quote is never closed", table->line);
    if (table->cell_count > table->header_count)
        return FAIL(error, "line %" PRIu64 " has %zu cells and the header has %zu; quote any cell that holds a '%c'",
                    table->line, table->cell_count, table->header_count, table->separator);
    struct turn turn = {.line = table->line, .sample = table->line, .group_order = table->line};
    uint32_t number = 0;
    if (!read_count(table, OUTPUT, &turn.output_tokens, error) ||
        !read_count(table, PROMPT, &turn.prompt_tokens, error) ||
        !read_count(table, PREDICTED, &turn.predicted_tokens, error) ||
        !read_count(table, LIMIT, &turn.max_tokens, error) || !read_count(table, TURN, &number, error))
        return false;
    for (enum column column = WAVE; column <= SAMPLE; column++)
        if (table->at[column] >= 0 && is_missing(cell_of(table, column)))
            return FAIL(error,
                        "line %" PRIu64 ": `%s` has no value; fill it in on every row, and remove rows of totals",
                        table->line, column_names[column]);
    if (!is_turn(table) && !is_missing(cell_of(table, TURN)))
        return FAIL(error, "line %" PRIu64 ": `episode` has no value; fill it in on every row that has a turn",
                    table->line);
    if (!read_tool_time(table, &turn, error) || !read_evaluation(table, &turn, error))
        return false;
    if (!turn.evaluation && !read_wave(input, table, &turn, error))
        return false;
    struct buf own = {0};
    buf_add_u64(&own, table->line);
    turn.number = number;
    struct str sample = cell_of(table, table->at[SAMPLE] >= 0 ? SAMPLE : EPISODE);
    struct str group = table->at[GROUP] >= 0 ? cell_of(table, GROUP) : is_turn(table) ? sample : buf_str(&own);
    turn.group = input_label(input, group, table->at[GROUP] >= 0 || is_turn(table) ? GROUP : COLUMNS);
    if (!is_missing(sample))
        turn.sample = input_label(input, sample, SAMPLE)->order;
    else if (table->at[EPISODE] >= 0)
        turn.sample = input_label(input, buf_str(&own), EPISODE)->order;
    buf_free(&own);
    input_add(input, turn);
    return true;
}

bool input_read_csv(struct input *input, struct str text, struct error *error)
{
    struct table table;
    bool sound = find_header(&table, text, error);
    while (sound && next_row(&table)) {
        bool note = table.cell_count < table.header_count &&
                    (str_starts(table.cells[0], "#") || str_starts(table.cells[0], "```"));
        if (table.cell_count && !note &&
            !names(cell_of(&table, OUTPUT), column_names[OUTPUT])) /* Joined files repeat the header. */
            sound = read_row(input, &table, error);
    }
    return sound;
}
