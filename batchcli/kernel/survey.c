/* Counts each column's cells by their form, such as float or word. It knows only the common forms, and hands the other
 * cells back to Python. scan.py describes each form. */
#include "cells.h"

/* A cell with spaces around it is counted under its form plus FORMS. */
typedef enum { EMPTY, NATURAL, NEGATIVE, ZEROS, FLOAT, LONG_FLOAT, BOOLEAN, MISSING, WORD, OTHER, FORMS } Form;

/* A column has COUNTS counts. The last is that of the cells whose content is less than their bytes. */
enum { ALTERED = 2 * FORMS, COUNTS };

enum { MOST_WHOLE_DIGITS = 15, LONGEST_NUMBER = 31 };

/* The columns of the table of samples. */
enum { SAMPLE_ROW, SAMPLE_COLUMN, SAMPLE_FORM, SAMPLE_TEXT, SAMPLE_COLUMNS };

/* A word that has a form of its own, such as true or nan. Its text is in lower case, and has at most 16 bytes. */
typedef struct {
    Span text;
    i64 form;
} KnownWord;

/* Whether digits with one decimal mark among them are more than a float holds. The rule is that of LONG_FLOAT in
 * core/cell_kinds.py. */
static bool is_long_float(Span magnitude, i64 whole_digits) {
    i64 digit_count = magnitude.size - 1;
    if (whole_digits >= 9) return digit_count >= 16;
    if (magnitude.at[0] != '0') return digit_count >= 18;
    i64 first_significant = 2;
    while (first_significant < magnitude.size && magnitude.at[first_significant] == '0') first_significant++;
    return magnitude.size - first_significant >= 18;
}

/* Whether a cell ends in an exponent of one or two digits that starts at `offset`. `stops` is as below. */
INLINE bool ends_in_exponent(Span cell, i64 offset, u64 stops) {
    if (lower_case(cell.at[offset]) != 'e') return false;
    offset++;
    offset += (cell.at[offset] == '+') | (cell.at[offset] == '-');
    i64 digit_count = cell.size - offset;
    return (digit_count == 1 || digit_count == 2) && lowest_bit(stops >> offset) == digit_count;
}

/* Returns the form of an empty cell or a common number, and OTHER for anything else. */
INLINE Form classify_number(Span cell, u8 decimal) {
    const u8 *text = cell.at;
    u64 is_negative = text[0] == '-';
    /* `stops` has a bit wherever a run of digits stops: at each other byte but a first sign, and at the cell's end. */
    u64 stops = find_non_digits(text) ^ is_negative;
    if (RARELY(cell.size < 1 || cell.size > 16)) {
        if (cell.size == 0) return EMPTY;
        if (cell.size > LONGEST_NUMBER) return OTHER;
        stops |= find_non_digits(text + 16) << 16;
    }
    stops |= (u64)1 << cell.size;

    i64 whole_end = lowest_bit(stops);
    i64 whole_digits = whole_end - is_negative;
    if (RARELY(whole_digits < 1 || whole_digits > MOST_WHOLE_DIGITS)) return OTHER;
    /* This tests for a 0 with more digits after it. Two tests would be mispredicted in a column such as 0.5, 1.5. */
    bool has_leading_zero = ((text[is_negative] ^ '0') | (whole_digits == 1)) == 0;
    if (RARELY(has_leading_zero)) return whole_end == cell.size && !is_negative ? ZEROS : OTHER;
    if (whole_end == cell.size) return NATURAL + is_negative;

    i64 digits_end = whole_end;
    if (text[whole_end] == decimal) {
        digits_end = lowest_bit(stops & (stops - 1));
        if (digits_end == whole_end + 1) return OTHER;
        if (digits_end == cell.size) {
            Span magnitude = {text + is_negative, cell.size - is_negative};
            return RARELY(cell.size > 16) && is_long_float(magnitude, whole_digits) ? LONG_FLOAT : FLOAT;
        }
    } else if (whole_digits > 1) {
        /* A text such as 12e3 may be a code. */
        return OTHER;
    }
    return ends_in_exponent(cell, digits_end, stops) ? FLOAT : OTHER;
}

/* Returns the form of a known word, WORD for a cell that can't be a number, and OTHER for one that may be. */
static Form classify_word(Span cell, const KnownWord *words, i64 word_count) {
    Vector lowered = load_vector(cell.at);
    Vector is_upper_case = (Vector)((Vector)(lowered - 'A') < 26);
    lowered |= is_upper_case & 0x20;
    for (const KnownWord *word = words; word < words + word_count; word++) {
        if (word->text.size != cell.size) continue;
        if (count_common_prefix(lowered, load_vector(word->text.at)) >= cell.size) return word->form;
    }
    for (i64 offset = 0; offset < cell.size; offset++) {
        u8 byte = cell.at[offset];
        bool is_sign = (byte == '+' || byte == '-') && (offset == 0 || lower_case(cell.at[offset - 1]) == 'e');
        bool may_be_in_number = is_digit(byte) || is_sign || byte == '.' || byte == ',' || lower_case(byte) == 'e';
        if (!may_be_in_number) return WORD;
    }
    return OTHER;
}

/* Returns the form of a cell that `classify_number` does not know, plus FORMS if it has spaces around it. */
static i64 classify_unusual(Span cell, u8 decimal, const KnownWord *words, i64 word_count) {
    Span trimmed = trim_blanks(cell, true);
    bool is_padded = trimmed.size < cell.size;
    Form form = OTHER;
    if (is_padded && trimmed.size) form = classify_number(trimmed, decimal);
    if (form == OTHER) form = classify_word(trimmed, words, word_count);
    return form + FORMS * is_padded;
}

/* Which cells of the last surveyed record were floats, if all the others were natural numbers. The records that follow
 * with the same layout are recognised whole, which is much quicker, and are counted together. */
typedef struct {
    u8 *is_float; /* a bit for each column */
    bool is_known;
    i64 uncounted_records;
} NumberLayout;

INLINE void set_bit(u8 *bitmap, i64 index, bool value) {
    u8 *byte = &bitmap[index >> 3];
    *byte = (*byte & ~(1 << (index & 7))) | value << (index & 7);
}

/* Adds the cells of the records that matched the layout to the counts. */
static void count_matched_records(NumberLayout *layout, i64 width, i64 (*counts)[COUNTS]) {
    if (layout->uncounted_records == 0) return;
    for (i64 column = 0; column < width; column++) {
        Form form = bit_at(layout->is_float, column) ? FLOAT : NATURAL;
        counts[column][form] += layout->uncounted_records;
    }
    layout->uncounted_records = 0;
}

/* Returns false if memory runs out. */
static bool append_sample(Column *samples, i64 row, i64 column, i64 form, Span cell, bool is_quoted) {
    return append_value(&samples[SAMPLE_ROW], true, row) && append_value(&samples[SAMPLE_COLUMN], true, column)
        && append_value(&samples[SAMPLE_FORM], true, form) && append_cell(&samples[SAMPLE_TEXT], cell, is_quoted);
}

/* Adds the cells of the columns that `is_surveyed` marks to `counts`. `samples` gets every OTHER cell, and each
 * column's first cell of each form. A record of the wrong width, or one with no value, is declined. */
EXPORT i64 survey(const Texts *records, const Dialect *given_dialect, const u8 *is_surveyed, const KnownWord *words,
                  i64 word_count, i64 (*restrict counts)[COUNTS], Column samples[SAMPLE_COLUMNS]) {
    /* A local copy can stay in registers. */
    const Dialect dialect = *given_dialect;
    u32 *starts = allocate_starts(&dialect, 1);
    /* The bitmap is read eight bytes at a time. */
    NumberLayout layout = {.is_float = calloc(dialect.width / 8 + 9, 1)};
    i64 result = starts && layout.is_float ? 0 : NO_MEMORY;

    for (i64 row = 0; row < records->count && result == 0; row++) {
        Span record = strip_line_end(text_at(records, row));
        if (layout.is_known && matches_number_layout(record, &dialect, layout.is_float)) {
            layout.uncounted_records++;
            continue;
        }
        count_matched_records(&layout, dialect.width, counts);
        if (!split_record(record, &dialect, starts)) {
            result = DECLINED;
            break;
        }
        i64 plain_numbers = 0;
        i64 content_bytes = 0;
        for (i64 column = 0; column < dialect.width; column++) {
            bool is_quoted;
            Span raw_cell = slice_cells(record.at, starts, column, column);
            Span cell = extract_content(raw_cell, &dialect, &is_quoted);
            bool is_altered = cell.size != raw_cell.size;
            if (is_altered) counts[column][ALTERED]++;
            content_bytes += cell.size;
            if (!is_surveyed[column]) continue;

            i64 form = classify_number(cell, dialect.decimal);
            bool is_other = form == OTHER;
            if (is_other) {
                form = classify_unusual(cell, dialect.decimal, words, word_count);
                is_other = form % FORMS == OTHER;
            }
            plain_numbers += (form == NATURAL || form == FLOAT) && !is_altered;
            bool has_only_numbers_so_far = plain_numbers > column;
            if (has_only_numbers_so_far) set_bit(layout.is_float, column, form == FLOAT);

            bool is_first_of_form = counts[column][form] == 0;
            counts[column][form]++;
            if (RARELY(is_first_of_form || is_other)) {
                if (!append_sample(samples, row, column, form, cell, is_quoted)) result = NO_MEMORY;
            }
        }
        if (content_bytes == 0) result = DECLINED;
        /* With sentinels, a cell that looks like a number may be missing. */
        layout.is_known = plain_numbers == dialect.width && dialect.sentinel_count == 0;
    }
    count_matched_records(&layout, dialect.width, counts);
    free(starts);
    free(layout.is_float);
    return result;
}
