/* Counts each column's cells by their form. It knows the common forms, and hands the other cells back. */
#include "cells.h"

/* A cell with spaces around it counts as its form plus FORMS. */
typedef enum { EMPTY, NATURAL, NEGATIVE, ZEROS, FLOAT, LONG_FLOAT, BOOLEAN, MISSING, WORD, OTHER, FORMS } Form;
/* A column's last count is of the cells whose content is not their bytes. */
enum { ALTERED = 2 * FORMS, COUNTS };
enum { MOST_DIGITS = 15, LONGEST_NUMBER = 31 };

typedef struct { Span text; i64 form; } Word; /* in lower case, and of at most 16 bytes */

/* The rule of LONG_FLOAT in kinds.py, for digits with one decimal mark among them. */
static bool is_long_float(Span magnitude, i64 whole_digits) {
    if (whole_digits >= 9) return magnitude.size - 1 >= 16;
    if (magnitude.at[0] != '0') return magnitude.size - 1 >= 18;
    i64 first = 2;
    while (first < magnitude.size && magnitude.at[first] == '0') first++;
    return magnitude.size - first >= 18;
}

INLINE Form number_form(Span cell, u8 decimal) {
    const u8 *text = cell.at;
    u64 negative = text[0] == '-', stops = non_digits(text) ^ negative;
    if (RARELY((u64)(cell.size - 1) >= 16)) {
        if (!cell.size || cell.size > LONGEST_NUMBER) return cell.size ? OTHER : EMPTY;
        stops |= non_digits(text + 16) << 16;
    }
    stops |= (u64)1 << cell.size;
    i64 at = lowest_bit(stops), digits = at - negative;
    if (RARELY((u64)(digits - 1) >= MOST_DIGITS)) return OTHER;
    if (RARELY(((text[negative] ^ '0') | (digits == 1)) == 0)) return at == cell.size && !negative ? ZEROS : OTHER;
    if (at == cell.size) return NATURAL + negative;
    if (text[at] == decimal) {
        i64 end = lowest_bit(stops & (stops - 1));
        if (end == at + 1) return OTHER;
        if (end == cell.size) {
            Span magnitude = {text + negative, end - negative};
            return RARELY(end > 16) && is_long_float(magnitude, digits) ? LONG_FLOAT : FLOAT;
        }
        at = end;
    } else if (digits > 1) {
        return OTHER;
    }
    if ((text[at++] | ' ') != 'e') return OTHER;
    at += (text[at] == '+') | (text[at] == '-');
    digits = cell.size - at;
    return (digits == 1 || digits == 2) && lowest_bit(stops >> at) == digits ? FLOAT : OTHER;
}

static Form word_form(Span cell, const Word *words, i64 word_count) {
    Vector lower = load(cell.at);
    lower |= (Vector)((Vector)(lower - 'A') < 26) & ' ';
    for (const Word *word = words; word < words + word_count; word++)
        if (word->text.size == cell.size && lowest_bit(~BITS(lower == load(word->text.at))) >= cell.size)
            return word->form;
    /* No number has other bytes than these, or a sign elsewhere. */
    for (i64 at = 0; at < cell.size; at++) {
        u8 byte = cell.at[at];
        bool is_sign = (byte == '+' || byte == '-') && (!at || (cell.at[at - 1] | ' ') == 'e');
        if (!(is_digit(byte) || is_sign || byte == '.' || byte == ',' || (byte | ' ') == 'e')) return WORD;
    }
    return OTHER;
}

static i64 unusual_form(Span cell, u8 decimal, const Word *words, i64 word_count) {
    Span bare = trimmed(cell, true);
    bool is_padded = bare.size < cell.size;
    Form form = is_padded && bare.size ? number_form(bare, decimal) : OTHER;
    return (form == OTHER ? word_form(bare, words, word_count) : form) + FORMS * is_padded;
}

/* The columns of the last record, if it had only floats and natural numbers, and how many like it have followed. */
typedef struct { u8 *is_float; bool is_set; i64 followers; } Model;

INLINE void set_bit(u8 *bits, i64 nth, bool value) { bits[nth >> 3] = (bits[nth >> 3] & ~(1 << (nth & 7))) | value << (nth & 7); }

static void count_followers(Model *model, i64 width, i64 (*counts)[COUNTS]) {
    for (i64 column = 0; model->followers && column < width; column++)
        counts[column][bit_at(model->is_float, column) ? FLOAT : NATURAL] += model->followers;
    model->followers = 0;
}

/* `samples` gets the row, column, form and text of every OTHER cell, and of each column's first cell of any form.
 * A ragged record, or one with no value, is declined. */
EXPORT i64 survey(const Texts *records, const Dialect *given, const u8 *is_surveyed, const Word *words,
                  i64 word_count, i64 (*restrict counts)[COUNTS], Column samples[4]) {
    const Dialect dialect = *given;
    u32 *starts = new_starts(&dialect, 1);
    Model model = {calloc(dialect.width / 8 + 9, 1), false, 0};
    i64 result = starts && model.is_float ? 0 : NO_MEMORY;
    for (i64 row = 0; row < records->count && !result; row++) {
        Span record = without_line_end(text_at(records, row));
        if (model.is_set && is_like_model(record, &dialect, model.is_float)) {
            model.followers++;
            continue;
        }
        count_followers(&model, dialect.width, counts);
        i64 numbers = 0, filled = 0, width = split_record(record, &dialect, starts) ? dialect.width : 0;
        for (i64 column = 0; column < width; column++) {
            bool is_quoted;
            Span raw = cells_between(record.at, starts, column, column), cell = content_of(raw, &dialect, &is_quoted);
            if (cell.size != raw.size) counts[column][ALTERED]++;
            filled |= cell.size;
            if (!is_surveyed[column]) continue;
            i64 form = number_form(cell, dialect.decimal);
            bool is_other = form == OTHER;
            if (is_other) {
                form = unusual_form(cell, dialect.decimal, words, word_count);
                is_other = form % FORMS == OTHER;
            }
            numbers += (form == NATURAL || form == FLOAT) && cell.size == raw.size;
            if (numbers > column) set_bit(model.is_float, column, form == FLOAT);
            if (RARELY(!counts[column][form]++ || is_other)
                && !(append_value(samples, true, row) && append_value(samples + 1, true, column)
                     && append_value(samples + 2, true, form) && append_cell(samples + 3, cell, is_quoted)))
                result = NO_MEMORY;
        }
        if (!filled) result = DECLINED;
        model.is_set = numbers == dialect.width && !dialect.sentinel_count;
    }
    count_followers(&model, dialect.width, counts);
    free(starts), free(model.is_float);
    return result;
}
