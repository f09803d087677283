/* Writes rows as JSON or CSV, from the cells of delimited records and from Arrow's buffers.
 *
 * It follows a template that render.py makes. A template is a list of parts, and a part is a list of steps. Each step
 * writes a fixed text and then one value.
 *
 * Each function that writes returns the end of what it wrote, or NULL if the output is full or the value is declined.
 * Short writes are not checked one by one, since the output has room to spare after `Writer.end`. */
#include <math.h>

#include "cells.h"
#include "numbers.h"

/* Where a step takes its value from. `ValueSource` in render.py describes each. */
typedef enum {
    NOTHING,
    /* These come from the record. Those for numbers and booleans trust the survey of the column. */
    CELLS, CELL_TEXT, CELL_NUMERAL, CELL_FLOAT_NUMERAL, CELL_BOOLEAN, CELL_INTEGER, CELL_FLOAT,
    /* These come from Arrow's buffers. The step that follows a LIST writes its items. */
    BOOLEAN, SIGNED, UNSIGNED, SINGLE, DOUBLE, TEXT, ENCODED, LIST,
} Source;

typedef struct {
    Span before;
    i64 source;
    i64 first_cell;
    i64 last_cell;
    const void *values;
    const i64 *offsets;
    const u8 *validity;
    i64 first_bit;     /* the offset into `validity`, and into boolean values */
    i64 notable_count; /* of the values that may need a note: non-finite floats and empty strings */
} Step;

typedef struct {
    i64 step_count;
    i64 is_once;  /* whether its steps run once for the batch, and not for each row */
    Span between; /* the text between two rows */
} Part;

typedef struct {
    i64 delimiter; /* 0 for JSON */
    Span null;
    Span not_a_number;
    Span infinity;
    Span minus_infinity;
} Style;

typedef struct {
    Dialect dialect;
    Style style;
    const u8 *end; /* the end of the output, less twice the padding */
    bool is_declined;
} Writer;

/* A delimited record, with the offsets of its cells from `split_record`. */
typedef struct {
    const u8 *at;
    const u32 *starts;
} SplitRecord;

INLINE u8 *write_text(const Writer *writer, u8 *out, Span text) {
    if (RARELY(text.size > writer->end - out)) return NULL;
    return copy_padded(out, text);
}

INLINE u8 *write_null(const Writer *writer, u8 *out) { return copy_padded(out, writer->style.null); }

/* Writes the JSON escape of a character below U+10000. */
INLINE u8 *write_escape(u8 *out, u32 code) {
    static const char letters[128] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    *out++ = '\\';
    if (code < 128 && letters[code]) {
        *out++ = letters[code];
        return out;
    }
    *out++ = 'u';
    for (int shift = 12; shift >= 0; shift -= 4) *out++ = "0123456789abcdef"[(code >> shift) & 15];
    return out;
}

/* Copies 16 bytes, and returns a bit for each that may start a character which needs an escape in JSON. */
INLINE u64 copy_and_find_special(u8 *out, const u8 *at) {
    Vector bytes = load_vector(at);
    memcpy(out, &bytes, 16);
    /* The last test is for 0xC2 and 0xE2 at once. */
    return BITS((bytes < ' ') | (bytes == '"') | (bytes == '\\') | (bytes == 0x7F) | ((bytes | 0x20) == 0xE2));
}

/* Writes a JSON string. `is_doubled` says that each quote in the text is doubled, as in a quoted cell.
 *
 * Besides what JSON requires, it escapes U+007F to U+009F, which terminals obey, and U+2028 and U+2029, at which some
 * readers end a line. */
static u8 *write_json_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    const u8 *at = text.at;
    const u8 *end = at + text.size;
    *out++ = '"';
    while (at < end) {
        if (RARELY(out > writer->end)) return NULL;
        /* 32 bytes are copied, but only those before the first special byte, or the text's end, are kept. */
        u64 stops = end - at < 32 ? (u64)1 << (end - at) : 0;
        stops |= copy_and_find_special(out, at);
        stops |= copy_and_find_special(out + 16, at + 16) << 16;
        if (!stops) {
            at += 32;
            out += 32;
            continue;
        }
        at += lowest_bit(stops);
        out += lowest_bit(stops);
        if (at == end) break;

        if (*at < 0x80) {
            out = write_escape(out, *at);
            at += 1 + (is_doubled & (*at == '"'));
        } else if (at[0] == 0xC2 && at[1] < 0xA0) {
            out = write_escape(out, at[1]);
            at += 2;
        } else if (at[0] == 0xE2 && at[1] == 0x80 && (at[2] == 0xA8 || at[2] == 0xA9)) {
            out = write_escape(out, at[2] == 0xA8 ? 0x2028 : 0x2029);
            at += 3;
        } else {
            *out++ = *at++;
        }
    }
    *out++ = '"';
    return out;
}

INLINE bool is_all_blank(Span text) {
    i64 blanks = 0;
    while (blanks < text.size && is_blank(text.at[blanks])) blanks++;
    return blanks == text.size;
}

/* Writes a text with each of its quotes doubled. */
INLINE u8 *write_doubling_quotes(const Writer *writer, u8 *out, Span text) {
    const u8 *end = text.at + text.size;
    const u8 *piece = text.at;
    const u8 *quote = memchr(piece, '"', text.size);
    while (quote) {
        /* The quote ends one piece and starts the next, and so is written twice. */
        out = write_text(writer, out, (Span){piece, quote + 1 - piece});
        if (!out) return NULL;
        piece = quote;
        quote = memchr(quote + 1, '"', end - quote - 1);
    }
    return write_text(writer, out, (Span){piece, end - piece});
}

/* Writes a CSV cell, in quotes only if it needs them. `is_doubled` is as for `write_json_string`. */
static u8 *write_csv_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    u32 separators = 0;
    u32 quotes = 0;
    for (i64 offset = 0; offset < text.size; offset += 16) {
        Vector bytes = load_vector(text.at + offset);
        u32 in_text = text.size - offset < 16 ? (1u << (text.size - offset)) - 1 : ~0u;
        separators |= in_text & BITS((bytes == (u8)writer->style.delimiter) | (bytes == '\n') | (bytes == '\r'));
        quotes |= in_text & BITS(bytes == '"');
    }
    /* A null has a text only where the cell is alone on its line. There, blank text would be a blank line too. */
    bool would_be_blank_line = writer->style.null.size && is_all_blank(text);
    if (!(separators | quotes | would_be_blank_line)) return write_text(writer, out, text);

    *out++ = '"';
    out = quotes && !is_doubled ? write_doubling_quotes(writer, out, text) : write_text(writer, out, text);
    if (!out) return NULL;
    *out++ = '"';
    return out;
}

INLINE u8 *write_string(const Writer *writer, u8 *out, Span text, bool is_doubled) {
    if (writer->style.delimiter) return write_csv_string(writer, out, text, is_doubled);
    return write_json_string(writer, out, text, is_doubled);
}

INLINE u8 *write_boolean(u8 *out, bool value) {
    static const char words[2][8] = {"false", "true"};
    memcpy(out, words[value], 8);
    return out + 5 - value;
}

/* Writes a number with the cell's own digits, and with a point as its decimal mark. With `wants_point`, a whole number
 * gets .0 after it. */
INLINE u8 *write_numeral(const Writer *writer, u8 *out, Span cell, bool wants_point) {
    u8 *end = write_text(writer, out, cell);
    if (!end || (!wants_point && writer->dialect.decimal == '.')) return end;
    i64 whole_end = *cell.at == '-';
    int digit_count;
    do {
        digit_count = lowest_bit(find_non_digits(cell.at + whole_end) | 1 << 16);
        whole_end += digit_count;
    } while (digit_count == 16);

    if (whole_end < cell.size) {
        if (cell.at[whole_end] == writer->dialect.decimal) out[whole_end] = '.';
    } else if (wants_point) {
        memcpy(end, ".0", 2);
        end += 2;
    }
    return end;
}

/* Whether a numeral is sure to be spelled as `write_double` would spell its value, as most short ones are. It then has
 * at most 15 digits around one point, does not end in 0, and is not so small as to need an exponent. */
INLINE bool is_spelled_shortest(Span cell) {
    u64 is_negative = *cell.at == '-';
    u64 in_cell = ((u64)1 << (cell.size & 31)) - 1;
    u64 non_digits = (find_non_digits(cell.at) ^ is_negative) & in_cell;
    if (cell.size > 16 || !non_digits || (non_digits & (non_digits - 1))) return false;
    if (cell.at[lowest_bit(non_digits)] != '.' || cell.at[cell.size - 1] == '0') return false;
    return memcmp(cell.at + is_negative, "0.00000", 7) != 0;
}

/* Writes the value of a cell as a double, in its shortest form. */
INLINE u8 *write_as_double(Writer *writer, u8 *out, Span cell) {
    if (is_spelled_shortest(cell)) return copy_padded(out, cell);
    Numeral numeral;
    double value;
    if (read_cell_numeral(cell, writer->dialect.decimal, &numeral) && convert_to_double(&numeral, &value)) {
        return write_double(out, value);
    }
    writer->is_declined = true;
    return NULL;
}

/* Writes one cell of a delimited record, in the way that `source` says. */
INLINE u8 *write_cell(Writer *writer, u8 *out, Source source, Span cell) {
    bool is_quoted;
    cell = extract_content(cell, &writer->dialect, &is_quoted);
    if (source == CELL_TEXT && cell.size) return write_string(writer, out, cell, is_quoted);
    cell = trim_blanks(cell, true);
    if (cell.size == 0) return write_null(writer, out);
    if (source == CELL_BOOLEAN) {
        /* Any other word in a column of booleans stands for a missing value. */
        u8 initial = lower_case(*cell.at);
        if (initial != 't' && initial != 'f') return write_null(writer, out);
        return write_boolean(out, initial == 't');
    }
    if (is_missing_number(cell)) return write_null(writer, out);
    if (source == CELL_FLOAT) return write_as_double(writer, out, cell);
    if (source == CELL_INTEGER && cell.size == 2 && memcmp(cell.at, "-0", 2) == 0) cell = (Span){cell.at + 1, 1};
    return write_numeral(writer, out, cell, source == CELL_FLOAT_NUMERAL);
}

INLINE u8 *write_float_value(const Writer *writer, u8 *out, Step *step, i64 index) {
    bool is_double = step->source == DOUBLE;
    double value = is_double ? ((const double *)step->values)[index] : ((const float *)step->values)[index];
    if (isfinite(value)) return is_double ? write_double(out, value) : write_single(out, (float)value);
    step->notable_count++;
    if (isnan(value)) return copy_padded(out, writer->style.not_a_number);
    return copy_padded(out, value > 0 ? writer->style.infinity : writer->style.minus_infinity);
}

INLINE u8 *write_integer_value(u8 *out, const Step *step, i64 index) {
    u64 bits = ((const u64 *)step->values)[index];
    u64 is_negative = (step->source == SIGNED) & (bits >> 63);
    /* The sign is always written, and is overwritten unless it is needed. That saves a branch. */
    *out = '-';
    return write_unsigned(out + is_negative, is_negative ? -bits : bits);
}

INLINE u8 *write_text_value(const Writer *writer, u8 *out, Step *step, i64 index) {
    Texts texts = {.data = step->values, .offsets = step->offsets};
    Span text = text_at(&texts, index);
    step->notable_count += text.size == 0;
    return step->source == TEXT ? write_string(writer, out, text, false) : write_text(writer, out, text);
}

static u8 *write_list(const Writer *writer, u8 *out, Step *items, i64 start, i64 stop);

/* Writes the value at `index` of the Arrow column that a step holds. */
INLINE u8 *write_value(const Writer *writer, u8 *out, Step *step, i64 index) {
    if (step->validity && !bit_at(step->validity, step->first_bit + index)) return write_null(writer, out);
    switch (step->source) {
    case SINGLE:
    case DOUBLE:
        return write_float_value(writer, out, step, index);
    case SIGNED:
    case UNSIGNED:
        return write_integer_value(out, step, index);
    case BOOLEAN:
        return write_boolean(out, bit_at(step->values, step->first_bit + index));
    case LIST:
        return write_list(writer, out, step + 1, step->offsets[index], step->offsets[index + 1]);
    default:
        return write_text_value(writer, out, step, index);
    }
}

/* Writes the values from `start` up to `stop` of the step `items`, as a JSON array. */
static u8 *write_list(const Writer *writer, u8 *out, Step *items, i64 start, i64 stop) {
    *out++ = '[';
    for (i64 index = start; index < stop; index++) {
        if (out > writer->end) return NULL;
        out = write_value(writer, out, items, index);
        if (!out) return NULL;
        *out++ = ',';
    }
    /* The bracket replaces the last comma, if there is one. */
    out -= stop > start;
    if (out > writer->end) return NULL;
    *out++ = ']';
    return out;
}

/* Runs `count` steps once. They take cells from `record`, and the values at `index` from Arrow's buffers. */
INLINE u8 *write_steps(Writer *writer, u8 *out, Step *steps, i64 count, i64 index, SplitRecord record) {
    for (Step *step = steps; step < steps + count && out; step++) {
        out = write_text(writer, out, step->before);
        if (!out || step->source == NOTHING) continue;
        if (step->source >= BOOLEAN) {
            out = write_value(writer, out, step, index);
            /* The list has already run the steps of its items. */
            while (step->source == LIST) step++;
        } else {
            Span cells = slice_cells(record.at, record.starts, step->first_cell, step->last_cell);
            if (step->source == CELLS) out = write_text(writer, out, cells);
            else out = write_cell(writer, out, step->source, cells);
        }
    }
    return out;
}

/* The rows of one batch. */
typedef struct {
    i64 number;
    i64 first_row;
    i64 stop_row;
    const Texts *records; /* of all batches, or NULL if no step takes cells */
    u32 *starts;          /* room for the offsets of the cells of this batch's records */
} Batch;

INLINE u32 *starts_of_row(const Batch *batch, i64 row, i64 width) {
    return batch->starts + (row - batch->first_row) * (width + 1);
}

/* Finds the cells of each record of a batch. Returns false if one has the wrong width. */
INLINE bool split_batch(const Batch *batch, const Dialect *dialect) {
    for (i64 row = batch->first_row; batch->records && row < batch->stop_row; row++) {
        Span record = strip_line_end(text_at(batch->records, row));
        if (!split_record(record, dialect, starts_of_row(batch, row, dialect->width))) return false;
    }
    return true;
}

/* Writes one part of the template for a batch. */
INLINE u8 *write_part(Writer *writer, u8 *out, const Part *part, Step *steps, const Batch *batch) {
    /* A part that runs once has a value for each batch, where another has a value for each row. */
    i64 first = part->is_once ? batch->number : batch->first_row;
    i64 stop = part->is_once ? batch->number + 1 : batch->stop_row;
    bool has_cells = batch->records && !part->is_once;
    for (i64 index = first; index < stop && out; index++) {
        if (index > first) out = write_text(writer, out, part->between);
        SplitRecord record = {0};
        if (has_cells) {
            record.at = text_at(batch->records, index).at;
            record.starts = starts_of_row(batch, index, writer->dialect.width);
        }
        out = write_steps(writer, out, steps, part->step_count, index, record);
    }
    return out;
}

/* Writes the batches from `next_batch` on into the `room` bytes of `output`, and sets the offset at which each ends.
 * Returns `batch_count`, or else the first batch for which there was no room.
 *
 * `bounds` holds the first row of each batch. If it is NULL, each row is a batch. No batch has over `most_rows`. */
EXPORT i64 render(const Texts *records, const Dialect *dialect, const Style *style, const Part *parts, i64 part_count,
                  Step *steps, const i64 *bounds, i64 next_batch, i64 batch_count, i64 most_rows, u8 *output, i64 room,
                  i64 *offsets) {
    if (room - offsets[next_batch] < 2 * PADDING) return next_batch;
    Writer writer = {*dialect, *style, .end = output + room - 2 * PADDING};
    u32 *starts = allocate_starts(dialect, records ? most_rows : 0);
    if (!starts) return NO_MEMORY;

    u8 *out = output + offsets[next_batch];
    for (; next_batch < batch_count; next_batch++) {
        i64 first_row = bounds ? bounds[next_batch] : next_batch;
        i64 stop_row = bounds ? bounds[next_batch + 1] : next_batch + 1;
        Batch batch = {next_batch, first_row, stop_row, records, starts};
        if (!split_batch(&batch, dialect)) {
            writer.is_declined = true;
            break;
        }
        Step *part_steps = steps;
        for (const Part *part = parts; part < parts + part_count && out; part++) {
            out = write_part(&writer, out, part, part_steps, &batch);
            part_steps += part->step_count;
        }
        if (!out || out > writer.end) break;
        offsets[next_batch + 1] = out - output;
    }
    free(starts);
    return writer.is_declined ? DECLINED : next_batch;
}
