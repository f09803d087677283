/* Parses delimited records, or JSON objects, into columns of known types. A value that does not fit is declined. */
#include "cells.h"
#include "numbers.h"

enum { MOST_INTEGER_DIGITS = 18, MOST_EXACT_DIGITS = 15 };

static bool grow(Buffer *buffer, i64 more) {
    i64 capacity = 2 * buffer->size + more + PADDING;
    u8 *data = realloc(buffer->data, capacity);
    if (data) buffer->data = data, buffer->capacity = capacity;
    return data;
}

INLINE bool reserve(Buffer *buffer, i64 more) {
    return !RARELY(buffer->size + more + PADDING > buffer->capacity) || grow(buffer, more);
}

static bool grow_column(Column *column) {
    i64 room = 2 * column->count + 16;
    u8 *is_null = realloc(column->is_null, room);
    if (is_null) memset((column->is_null = is_null) + column->count, 0, room - column->count);
    i64 *values = is_null ? realloc(column->values, 8 * room) : NULL;
    if (values) column->values = values, column->room = room;
    return values;
}

bool append_value(Column *column, bool is_valid, i64 value) {
    i64 nth = column->count;
    if (RARELY(nth == column->room) && !grow_column(column)) return false;
    column->values[nth] = value;
    column->count = nth + 1;
    if (!is_valid) column->is_null[nth] = true, column->nulls++;
    return true;
}

/* A missing object's members are missing too. */
static bool append_null(Column *column) {
    for (Column *it = column + 1; column->type == STRUCTS && it <= column + column->descendants; it += it->descendants + 1)
        if (!append_null(it)) return false;
    return append_value(column, false, column->type == LISTS ? column[1].count : column->text.size);
}

bool append_cell(Column *column, Span cell, bool is_quoted) {
    Buffer *text = &column->text;
    if (!reserve(text, cell.size)) return false;
    u8 *out = text->data + text->size;
    const u8 *at = cell.at, *end = at + cell.size;
    for (const u8 *quote; is_quoted && at < end && (quote = memchr(at, '"', end - at)); at = quote + 2)
        out = copy(out, (Span){at, quote + 1 - at});
    text->size = copy(out, (Span){at, at < end ? end - at : 0}) - text->data;
    return append_value(column, cell.size > 0, text->size);
}

INLINE bool append_number(Column *column, const Numeral *numeral) {
    i64 bits;
    double value;
    if (column->type == FLOATS && to_double(numeral, &value)) memcpy(&bits, &value, 8);
    else if (column->type == INTEGERS && numeral->is_whole && numeral->digit_count <= MOST_INTEGER_DIGITS)
        bits = (i64)numeral->digits * (1 - 2 * numeral->negative);
    else return false;
    return append_value(column, true, bits);
}

/* Whether a numeral may be a LONG_FLOAT of kinds.py, and is not just a float as programs print it. */
static bool may_lose_digits(const Numeral *numeral) {
    bool has_18_digits = numeral->digit_count > 19 || numeral->digits >= 100000000000000000;
    if (!has_18_digits && numeral->digit_count + numeral->exponent < 9) return false;
    double value;
    u8 printed[PADDING];
    if (!to_double(numeral, &value)) return true;
    i64 size = write_double(printed, value) - printed;
    return size != numeral->text.size || memcmp(printed, numeral->text.at, size);
}

EXPORT void free_columns(Column *columns, i64 count) {
    for (Column *it = columns; it < columns + count; it++) free(it->is_null), free(it->values), free(it->text.data);
}

/* It trusts the survey that a cell among numbers that does not end in a digit is a word for a missing value. */
EXPORT i64 parse_delimited(const Texts *records, const Dialect *dialect, Column *columns, i64 count) {
    u32 *starts = new_starts(dialect, 1);
    bool is_fine = starts;
    for (i64 row = 0; row < records->count && is_fine; row++) {
        Span record = without_line_end(text_at(records, row));
        is_fine = split_record(record, dialect, starts);
        for (Column *column = columns; column < columns + count && is_fine; column++) {
            bool is_quoted;
            Numeral numeral;
            Span cell = content_of(cells_between(record.at, starts, column->cell, column->cell), dialect, &is_quoted);
            if (column->type == STRINGS) is_fine = append_cell(column, cell, is_quoted);
            else if (!(cell = trimmed(cell, true)).size || !is_digit(cell.at[cell.size - 1])) is_fine = append_null(column);
            else is_fine = read_numeral(cell.at, dialect->decimal, &numeral) && numeral.text.size == cell.size
                        && append_number(column, &numeral);
        }
    }
    free(starts);
    return is_fine ? 0 : DECLINED;
}

/* `last` is the record's final line feed. Nothing but space matches one, so no read goes past it. */
typedef struct { const u8 *at, *last; Buffer key; } Cursor;

INLINE u8 peek(Cursor *cursor) {
    while (RARELY(*cursor->at <= ' ') && cursor->at < cursor->last
           && (is_blank(*cursor->at) || *cursor->at == '\n' || *cursor->at == '\r'))
        cursor->at++;
    return *cursor->at;
}

INLINE bool skip_mark(Cursor *cursor, u8 mark) { return peek(cursor) == mark && ++cursor->at; }

INLINE bool skip_word(Cursor *cursor, const char *word) {
    return !memcmp(cursor->at, word, strlen(word)) && (cursor->at += strlen(word));
}

/* The code of an escape such as \u00e9, or a negative number. */
static int read_code(Cursor *cursor) {
    int code = 0;
    if (!skip_word(cursor, "\\u")) return -1;
    for (int nth = 0; nth < 4; nth++, cursor->at++) {
        u8 byte = *cursor->at, letter = (byte | ' ') - 'a';
        if (!is_digit(byte) && letter > 5) return -1;
        code = 16 * code + (is_digit(byte) ? byte - '0' : 10 + letter);
    }
    return code;
}

static bool read_escape(Cursor *cursor, Buffer *text) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    int code = meanings[cursor->at[1]];
    if (code) cursor->at += 2;
    else if ((code = read_code(cursor)) < 0 || code >> 10 == 0xDC00 >> 10) return false;
    if (code >> 10 == 0xD800 >> 10) {
        int low = read_code(cursor);
        if (low >> 10 != 0xDC00 >> 10) return false;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text->data[text->size++] = more ? (u8)(0xFF80 >> more | code >> 6 * more) : code;
    while (more--) text->data[text->size++] = 0x80 | (code >> 6 * more & 0x3F);
    return true;
}

/* From just after its opening quote. */
static bool read_string(Cursor *cursor, Buffer *text) {
    while (reserve(text, 16)) {
        Vector bytes = load(cursor->at);
        memcpy(text->data + text->size, &bytes, 16);
        int plain = lowest_bit(BITS((bytes < ' ') | (bytes == '"') | (bytes == '\\')) | 1 << 16);
        cursor->at += plain, text->size += plain;
        if (plain == 16) continue;
        if (*cursor->at != '\\') return *cursor->at++ == '"';
        if (!read_escape(cursor, text)) break;
    }
    return false;
}

/* Keys mostly come in the same order, and with no escape. No column's key needs one. */
INLINE Column *read_key(Cursor *cursor, Column *object, Column *expected) {
    Column *last = object + object->descendants;
    if (!skip_mark(cursor, '"')) return NULL;
    if (expected <= last && starts_with((Span){cursor->at, cursor->last - cursor->at}, expected->key)
        && cursor->at[expected->key.size] == '"')
        return cursor->at += expected->key.size + 1, expected;
    cursor->key.size = 0;
    if (!read_string(cursor, &cursor->key)) return NULL;
    for (Column *it = object + 1; it <= last; it += it->descendants + 1)
        if (it->key.size == cursor->key.size && !memcmp(it->key.at, cursor->key.data, it->key.size)) return it;
    return NULL;
}

static bool read_object(Cursor *cursor, Column *object, bool may_lack_keys);
static bool read_list(Cursor *cursor, Column *list);

INLINE bool read_value(Cursor *cursor, Column *column) {
    Numeral numeral;
    if (peek(cursor) == 'n') return skip_word(cursor, "null") && append_null(column);
    switch (column->type) {
    case INTEGERS:
    case FLOATS:
        if (!read_numeral(cursor->at, '.', &numeral)) return false;
        cursor->at += numeral.text.size;
        /* To Python a whole number is an integer, even among floats: -0 is 0, and a long one may not fit. */
        if (numeral.is_whole) {
            if (column->type == FLOATS && numeral.digit_count > MOST_EXACT_DIGITS) return false;
            numeral.negative &= numeral.digits > 0;
            column->wholes++;
        } else if (RARELY(numeral.digit_count > MOST_EXACT_DIGITS) && may_lose_digits(&numeral)) {
            return false;
        }
        return append_number(column, &numeral);
    case BOOLEANS:
        return skip_word(cursor, "true") ? append_value(column, true, 1)
                                         : skip_word(cursor, "false") && append_value(column, true, 0);
    case STRINGS:
        return skip_mark(cursor, '"') && read_string(cursor, &column->text) && append_value(column, true, column->text.size);
    case LISTS:
        return read_list(cursor, column);
    default:
        return column->type == STRUCTS && read_object(cursor, column, false);
    }
}

static bool read_list(Cursor *cursor, Column *list) {
    if (!skip_mark(cursor, '[')) return false;
    if (peek(cursor) != ']') {
        do if (!read_value(cursor, list + 1)) return false;
        while (skip_mark(cursor, ','));
    }
    return skip_mark(cursor, ']') && append_value(list, true, list[1].count);
}

static bool read_object(Cursor *cursor, Column *object, bool may_lack_keys) {
    Column *member = object + 1;
    if (!skip_mark(cursor, '{')) return false;
    do {
        /* A member that is ahead of its object has had its key already. */
        member = read_key(cursor, object, member);
        if (!member || member->count > object->count || !skip_mark(cursor, ':') || !read_value(cursor, member)) return false;
        member += member->descendants + 1;
    } while (skip_mark(cursor, ','));
    for (member = object + 1; member <= object + object->descendants; member += member->descendants + 1)
        if (member->count == object->count && !(may_lack_keys && ++member->absent && append_null(member))) return false;
    return skip_mark(cursor, '}') && append_value(object, true, 0);
}

/* Each record is one object of `columns[0]`. The text is valid UTF-8. */
EXPORT i64 parse_json(const Texts *records, Column *columns) {
    Cursor cursor = {0};
    bool is_fine = true;
    for (i64 row = 0; row < records->count && is_fine; row++) {
        Span record = text_at(records, row);
        if (!(is_fine = record.size && record.at[record.size - 1] == '\n')) break;
        cursor.at = record.at, cursor.last = record.at + record.size - 1;
        is_fine = read_object(&cursor, columns, true) && peek(&cursor) == '\n' && cursor.at == cursor.last;
    }
    free(cursor.key.data);
    return is_fine ? 0 : DECLINED;
}
