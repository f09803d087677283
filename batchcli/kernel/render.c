/* Writes rows as JSON or CSV, from the cells of records and from Arrow's buffers, by a template that Python makes.
 *
 * A template is a list of parts, and a part a list of steps. Each step writes fixed text and then one value. */
#include <math.h>

#include "cells.h"
#include "numbers.h"

typedef enum {
    NOTHING,
    /* From the record. All but the first take a cell's content, and the last five trust the survey. */
    CELLS, CELL_TEXT, CELL_NUMERAL, CELL_FLOAT_NUMERAL, CELL_BOOLEAN, CELL_INTEGER, CELL_FLOAT,
    /* From Arrow's buffers. The step after a list's writes its items. */
    BOOLEAN, SIGNED, UNSIGNED, SINGLE, DOUBLE, TEXT, ENCODED, LIST,
} Source;

typedef struct {
    Span before;
    i64 source, first_cell, last_cell;
    const void *values;
    const i64 *offsets;
    const u8 *validity;
    i64 first_bit;
    i64 notable; /* counts the values that may need a note: non-finite floats and empty strings */
} Step;

/* Its steps run once for a batch, or else for each of its rows, with text between two. */
typedef struct { i64 step_count, is_once; Span between; } Part;

typedef struct {
    i64 delimiter; /* 0 for JSON */
    Span null, not_a_number, infinity, minus_infinity;
} Style;

typedef struct {
    Dialect dialect;
    Style style;
    const u8 *end; /* of the output, less twice the padding */
    bool is_declined;
} Writer;

/* Each function that writes returns where it stopped, or NULL if the output is full. */
INLINE u8 *put(const Writer *writer, u8 *out, Span text) {
    return RARELY(text.size > writer->end - out) ? NULL : copy(out, text);
}

INLINE u8 *write_escape(u8 *out, u32 code) {
    static const char letters[128] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    *out++ = '\\';
    if (code < 128 && letters[code]) return *out = letters[code], out + 1;
    *out++ = 'u';
    for (int shift = 12; shift >= 0; shift -= 4) *out++ = "0123456789abcdef"[code >> shift & 15];
    return out;
}

/* It also escapes U+007F to U+009F, which terminals obey, and U+2028 and U+2029, at which some readers end a line. */
static u8 *write_json_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    *out++ = '"';
    for (const u8 *at = text.at, *end = at + text.size; at < end;) {
        if (RARELY(out > writer->end)) return NULL;
        u64 special = end - at < 32 ? (u64)1 << (end - at) : 0;
        for (int half = 0; half < 32; half += 16) {
            Vector bytes = load(at + half);
            memcpy(out + half, &bytes, 16);
            special |= BITS((bytes < ' ') | (bytes == '"') | (bytes == '\\') | (bytes == 0x7F) | ((bytes | ' ') == 0xE2))
                    << half;
        }
        if (!special) { at += 32, out += 32; continue; }
        at += lowest_bit(special), out += lowest_bit(special);
        if (at == end) break;
        if (*at < 0x80) out = write_escape(out, *at), at += 1 + (is_doubled & (*at == '"'));
        else if (*at == 0xC2 && at[1] < 0xA0) out = write_escape(out, at[1]), at += 2;
        else if (*at == 0xE2 && at[1] == 0x80 && (at[2] | 1) == 0xA9) out = write_escape(out, 0x2028 | (at[2] & 1)), at += 3;
        else *out++ = *at++;
    }
    *out++ = '"';
    return out;
}

static u8 *write_csv_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    u32 needs_quotes = 0, has_quotes = 0;
    for (i64 at = 0; at < text.size; at += 16) {
        Vector bytes = load(text.at + at);
        u32 own = text.size - at < 16 ? (1u << (text.size - at)) - 1 : ~0u;
        needs_quotes |= own & BITS((bytes == (u8)writer->style.delimiter) | (bytes == '\n') | (bytes == '\r'));
        has_quotes |= own & BITS(bytes == '"');
    }
    /* Where a null must be quoted so as not to be a blank line, so must blank text. */
    if (writer->style.null.size) {
        i64 blanks = 0;
        while (blanks < text.size && (text.at[blanks] == ' ' || text.at[blanks] == '\t')) blanks++;
        needs_quotes |= blanks == text.size;
    }
    if (!(needs_quotes | has_quotes)) return put(writer, out, text);
    *out++ = '"';
    /* Each quote ends one piece and starts the next, and so is written twice. */
    const u8 *piece = text.at, *end = piece + text.size;
    for (const u8 *at = piece; has_quotes && !is_doubled && (at = memchr(at, '"', end - at)); piece = at++)
        if (!(out = put(writer, out, (Span){piece, at + 1 - piece}))) return NULL;
    if ((out = put(writer, out, (Span){piece, end - piece}))) *out++ = '"';
    return out;
}

INLINE u8 *write_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    return (writer->style.delimiter ? write_csv_string : write_json_string)(writer, out, text, is_doubled);
}

INLINE u8 *write_boolean(u8 *out, bool value) {
    static const char words[2][8] = {"false", "true"};
    return (u8 *)memcpy(out, words[value], 8) + 5 - value;
}

/* The cell's own digits, with a decimal point, and with .0 after a whole number where one is wanted. */
INLINE u8 *write_numeral(const Writer *writer, u8 *out, Span cell, bool wants_point) {
    u8 *end = put(writer, out, cell);
    if (!end || !(wants_point || writer->dialect.decimal != '.')) return end;
    i64 at = *cell.at == '-';
    for (int run = 16; run == 16; at += run) run = lowest_bit(non_digits(cell.at + at) | 1 << 16);
    if (at >= cell.size) return wants_point ? (u8 *)memcpy(end, ".0", 2) + 2 : end;
    if (cell.at[at] == writer->dialect.decimal) out[at] = '.';
    return end;
}

INLINE u8 *write_as_double(Writer *writer, u8 *out, Span cell) {
    /* Most short numerals are already spelled as their values are. */
    u64 negative = *cell.at == '-', stops = (non_digits(cell.at) ^ negative) & (((u64)1 << (cell.size & 31)) - 1);
    if (cell.size <= 16 && stops && !(stops & (stops - 1)) && cell.at[lowest_bit(stops)] == '.'
        && cell.at[cell.size - 1] != '0' && memcmp(cell.at + negative, "0.00000", 7))
        return copy(out, cell);
    Numeral numeral;
    double value;
    if (read_numeral(cell.at, writer->dialect.decimal, &numeral) && numeral.text.size == cell.size
        && to_double(&numeral, &value))
        return write_double(out, value);
    writer->is_declined = true;
    return NULL;
}

INLINE u8 *write_cell(Writer *writer, u8 *out, Source source, Span cell) {
    bool is_quoted;
    cell = content_of(cell, &writer->dialect, &is_quoted);
    if (source == CELL_TEXT && cell.size) return write_string(writer, out, cell, is_quoted);
    cell = trimmed(cell, true);
    if (!cell.size) return copy(out, writer->style.null);
    /* What is neither a boolean nor a number in such a column is a word for a missing value. */
    if (source == CELL_BOOLEAN) {
        u8 first = *cell.at | ' ';
        return first == 't' || first == 'f' ? write_boolean(out, first == 't') : copy(out, writer->style.null);
    }
    if (!is_digit(cell.at[cell.size - 1])) return copy(out, writer->style.null);
    if (source == CELL_FLOAT) return write_as_double(writer, out, cell);
    if (source == CELL_INTEGER && cell.size == 2 && !memcmp(cell.at, "-0", 2)) cell.at++, cell.size--;
    return write_numeral(writer, out, cell, source == CELL_FLOAT_NUMERAL);
}

static u8 *write_list(const Writer *writer, u8 *out, Step *items, i64 start, i64 stop);

INLINE u8 *write_value(const Writer *writer, u8 *out, Step *step, i64 nth) {
    const Style *style = &writer->style;
    if (step->validity && !bit_at(step->validity, step->first_bit + nth)) return copy(out, style->null);
    switch (step->source) {
    case SINGLE:
    case DOUBLE: {
        double value = step->source == DOUBLE ? ((const double *)step->values)[nth] : ((const float *)step->values)[nth];
        if (isfinite(value)) return step->source == DOUBLE ? write_double(out, value) : write_single(out, (float)value);
        step->notable++;
        return copy(out, isnan(value) ? style->not_a_number : value > 0 ? style->infinity : style->minus_infinity);
    }
    case SIGNED:
    case UNSIGNED: {
        u64 value = ((const u64 *)step->values)[nth], is_negative = (step->source == SIGNED) & (value >> 63);
        *out = '-';
        return write_unsigned(out + is_negative, is_negative ? -value : value);
    }
    case BOOLEAN:
        return write_boolean(out, bit_at(step->values, step->first_bit + nth));
    case LIST:
        return write_list(writer, out, step + 1, step->offsets[nth], step->offsets[nth + 1]);
    default: {
        Span text = text_at(&(Texts){step->values, step->offsets, 0}, nth);
        step->notable += !text.size;
        return step->source == TEXT ? write_string(writer, out, text, false) : put(writer, out, text);
    }
    }
}

static u8 *write_list(const Writer *writer, u8 *out, Step *items, i64 start, i64 stop) {
    *out++ = '[';
    for (i64 nth = start; nth < stop; nth++) {
        if (out > writer->end || !(out = write_value(writer, out, items, nth))) return NULL;
        *out++ = ',';
    }
    out -= stop > start;
    if (out > writer->end) return NULL;
    *out++ = ']';
    return out;
}

INLINE u8 *write_steps(Writer *writer, u8 *out, Step *step, i64 count, i64 nth, const u8 *record, const u32 *starts) {
    for (const Step *end = step + count; step < end && out; step++) {
        if (!(out = put(writer, out, step->before)) || step->source == NOTHING) continue;
        if (step->source >= BOOLEAN) {
            out = write_value(writer, out, step, nth);
            while (step->source == LIST) step++;
            continue;
        }
        Span cells = cells_between(record, starts, step->first_cell, step->last_cell);
        out = step->source == CELLS ? put(writer, out, cells) : write_cell(writer, out, step->source, cells);
    }
    return out;
}

/* Writes the batches from `batch` on, each from its own offset in `offsets`, and sets the next one's. Without `bounds`,
 * each row is a batch. It returns `batch_count`, or else the first batch for which the output had no room. */
EXPORT i64 render(const Texts *records, const Dialect *dialect, const Style *style, const Part *parts, i64 part_count,
                  Step *steps, const i64 *bounds, i64 batch, i64 batch_count, i64 most_rows,
                  u8 *output, i64 room, i64 *offsets) {
    if (room - offsets[batch] < 2 * PADDING) return batch;
    Writer writer = {*dialect, *style, output + room - 2 * PADDING, false};
    const i64 stride = dialect->width + 1;
    u32 *starts = new_starts(dialect, records ? most_rows : 0);
    if (!starts) return NO_MEMORY;
    for (u8 *out = output + offsets[batch]; batch < batch_count; offsets[++batch] = out - output) {
        i64 first = bounds ? bounds[batch] : batch, stop = bounds ? bounds[batch + 1] : batch + 1;
        for (i64 row = first; records && row < stop; row++)
            if (!split_record(without_line_end(text_at(records, row)), dialect, starts + (row - first) * stride))
                writer.is_declined = true, out = NULL;
        Step *step = steps;
        for (const Part *part = parts; part < parts + part_count && out; step += part++->step_count) {
            i64 from = part->is_once ? batch : first, to = part->is_once ? batch + 1 : stop;
            bool has_cells = records && !part->is_once;
            for (i64 nth = from; nth < to && out; nth++) {
                if (nth > from) out = put(&writer, out, part->between);
                out = write_steps(&writer, out, step, part->step_count, nth, has_cells ? text_at(records, nth).at : NULL,
                                  starts + (has_cells ? (nth - first) * stride : 0));
            }
        }
        if (!out || out > writer.end) break;
    }
    free(starts);
    return writer.is_declined ? DECLINED : batch;
}
