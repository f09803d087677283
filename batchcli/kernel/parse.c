/* Parses delimited records, or JSON objects, into columns of known types. A value that does not fit is declined.
 *
 * A function that returns a bool returns false to decline, or if memory runs out. */
#include "cells.h"
#include "numbers.h"

/* Any whole number of this many digits fits an int64, or is exact as a double. */
enum { MOST_INTEGER_DIGITS = 18, MOST_EXACT_DIGITS = 15 };

static bool grow_buffer(Buffer *buffer, i64 more_bytes) {
    i64 capacity = 2 * buffer->size + more_bytes + PADDING;
    u8 *data = realloc(buffer->data, capacity);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

/* Makes room at the end of a buffer for `more_bytes` and the padding. */
INLINE bool reserve_bytes(Buffer *buffer, i64 more_bytes) {
    if (RARELY(buffer->size + more_bytes + PADDING > buffer->capacity)) return grow_buffer(buffer, more_bytes);
    return true;
}

/* Gives a column room for `capacity` values, which must be more than it has. */
static bool resize_column(Column *column, i64 capacity) {
    u8 *is_null = realloc(column->is_null, capacity);
    if (!is_null) return false;
    memset(is_null + column->count, 0, capacity - column->count);
    column->is_null = is_null;
    i64 *values = realloc(column->values, capacity * sizeof *values);
    if (!values) return false;
    column->values = values;
    column->capacity = capacity;
    return true;
}

bool append_value(Column *column, bool is_valid, i64 value) {
    i64 index = column->count;
    if (RARELY(index == column->capacity) && !resize_column(column, 2 * index + 16)) return false;
    column->values[index] = value;
    column->count = index + 1;
    if (!is_valid) {
        column->is_null[index] = true;
        column->null_count++;
    }
    return true;
}

INLINE Column *first_child(Column *column) { return column + 1; }

/* Returns the column that follows this one and all its descendants. For a member, that is the next member. */
INLINE Column *skip_column(Column *column) { return column + column->descendants + 1; }

/* Appends a null. For an object, each member gets a null too. */
static bool append_null(Column *column) {
    if (column->type == STRUCTS) {
        for (Column *member = first_child(column); member < skip_column(column); member = skip_column(member)) {
            if (!append_null(member)) return false;
        }
    }
    /* A null string or list ends where the one before it ended. */
    i64 end_offset = column->type == LISTS ? first_child(column)->count : column->text.size;
    return append_value(column, false, end_offset);
}

bool append_cell(Column *column, Span cell, bool is_quoted) {
    Buffer *text = &column->text;
    if (!reserve_bytes(text, cell.size)) return false;
    u8 *out = text->data + text->size;
    const u8 *at = cell.at;
    const u8 *end = at + cell.size;
    while (is_quoted && at < end) {
        const u8 *quote = memchr(at, '"', end - at);
        if (!quote) break;
        out = copy_padded(out, (Span){at, quote + 1 - at});
        at = quote + 2;
    }
    if (at < end) out = copy_padded(out, (Span){at, end - at});
    text->size = out - text->data;
    return append_value(column, cell.size > 0, text->size);
}

INLINE bool append_number(Column *column, const Numeral *numeral) {
    i64 bits;
    if (column->type == FLOATS) {
        double value;
        if (!convert_to_double(numeral, &value)) return false;
        memcpy(&bits, &value, 8);
    } else {
        if (column->type != INTEGERS || !numeral->is_whole || numeral->digit_count > MOST_INTEGER_DIGITS) return false;
        bits = (i64)numeral->digits * sign_of(numeral);
    }
    return append_value(column, true, bits);
}

EXPORT void free_columns(Column *columns, i64 count) {
    for (Column *column = columns; column < columns + count; column++) {
        free(column->is_null);
        free(column->values);
        free(column->text.data);
    }
}

/* Appends the value of one cell of a delimited record to its column. */
INLINE bool parse_cell(Column *column, Span cell, const Dialect *dialect) {
    bool is_quoted;
    Span content = extract_content(cell, dialect, &is_quoted);
    if (column->type == STRINGS) return append_cell(column, content, is_quoted);
    content = trim_blanks(content, true);
    if (is_missing_number(content)) return append_null(column);
    Numeral numeral;
    return read_cell_numeral(content, dialect->decimal, &numeral) && append_number(column, &numeral);
}

/* Appends a value from each record to each of `count` columns of strings or numbers. */
EXPORT i64 parse_delimited(const Texts *records, const Dialect *given_dialect, Column *columns, i64 count) {
    /* A local copy can stay in registers. */
    const Dialect dialect = *given_dialect;
    u32 *starts = allocate_starts(&dialect, 1);
    bool is_parsed = starts != NULL;
    for (Column *column = columns; column < columns + count && is_parsed; column++) {
        is_parsed = resize_column(column, column->count + records->count + 1);
    }
    for (i64 row = 0; row < records->count && is_parsed; row++) {
        Span record = strip_line_end(text_at(records, row));
        is_parsed = split_record(record, given_dialect, starts);
        for (Column *column = columns; column < columns + count && is_parsed; column++) {
            Span cell = slice_cells(record.at, starts, column->cell, column->cell);
            is_parsed = parse_cell(column, cell, &dialect);
        }
    }
    free(starts);
    return is_parsed ? 0 : DECLINED;
}

/* A position in one JSON record. */
typedef struct {
    const u8 *at;
    const u8 *last; /* the record's final LF. Only white space matches an LF, so no read goes past it */
    Buffer key;     /* room to unescape a key */
} Cursor;

INLINE bool is_json_space(u8 byte) { return is_blank(byte) || byte == '\n' || byte == '\r'; }

/* Moves past any white space, and returns the next byte. */
INLINE u8 peek(Cursor *cursor) {
    while (RARELY(*cursor->at <= ' ') && cursor->at < cursor->last && is_json_space(*cursor->at)) cursor->at++;
    return *cursor->at;
}

/* Moves past any white space and then past `mark`. Returns false if another byte comes in its place. */
INLINE bool skip_mark(Cursor *cursor, u8 mark) {
    if (peek(cursor) != mark) return false;
    cursor->at++;
    return true;
}

/* Moves past `word`. Returns false, and stays, if other bytes come next. */
INLINE bool skip_word(Cursor *cursor, const char *word) {
    if (memcmp(cursor->at, word, strlen(word)) != 0) return false;
    cursor->at += strlen(word);
    return true;
}

/* Reads an escape such as \u00e9, and returns its code, or -1 if there is none. */
static int read_unicode_escape(Cursor *cursor) {
    if (!skip_word(cursor, "\\u")) return -1;
    int code = 0;
    for (int index = 0; index < 4; index++) {
        u8 byte = *cursor->at;
        u8 letter = lower_case(byte) - 'a';
        if (!is_digit(byte) && letter > 5) return -1;
        code = 16 * code + (is_digit(byte) ? byte - '0' : 10 + letter);
        cursor->at++;
    }
    return code;
}

INLINE bool is_high_surrogate(int code) { return code >= 0xD800 && code < 0xDC00; }

INLINE bool is_low_surrogate(int code) { return code >= 0xDC00 && code < 0xE000; }

/* Appends a character as UTF-8. The buffer must have room for it. */
static void append_character(Buffer *text, int code) {
    static const u8 first_byte_marks[] = {0x00, 0xC0, 0xE0, 0xF0};
    int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text->data[text->size++] = first_byte_marks[following] | code >> (6 * following);
    for (int index = following - 1; index >= 0; index--) {
        text->data[text->size++] = 0x80 | ((code >> (6 * index)) & 0x3F);
    }
}

/* Reads the escape that starts at the cursor's backslash, and appends its character. A lone surrogate is declined. */
static bool read_escape(Cursor *cursor, Buffer *text) {
    static const char short_escapes[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                            ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    int code = short_escapes[cursor->at[1]];
    if (code) {
        cursor->at += 2;
    } else {
        code = read_unicode_escape(cursor);
        if (code < 0 || is_low_surrogate(code)) return false;
    }
    if (is_high_surrogate(code)) {
        int low = read_unicode_escape(cursor);
        if (!is_low_surrogate(low)) return false;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    append_character(text, code);
    return true;
}

/* Reads the rest of a string whose opening quote has been skipped, and appends it to `text`. */
static bool read_string(Cursor *cursor, Buffer *text) {
    while (reserve_bytes(text, 16)) {
        /* Sixteen bytes are copied, but only those before the first special byte are kept. */
        Vector bytes = load_vector(cursor->at);
        memcpy(text->data + text->size, &bytes, 16);
        u32 special = BITS((bytes < ' ') | (bytes == '"') | (bytes == '\\'));
        if (!special) {
            cursor->at += 16;
            text->size += 16;
            continue;
        }
        cursor->at += lowest_bit(special);
        text->size += lowest_bit(special);
        if (*cursor->at != '\\') return skip_word(cursor, "\"");
        if (!read_escape(cursor, text)) return false;
    }
    return false;
}

/* Reads a key, and returns the member of `object` that has it, or NULL. Keys mostly come in the same order and with
 * no escapes, so the bytes are first compared with the key of the `expected` member. */
INLINE Column *read_key(Cursor *cursor, Column *object, Column *expected) {
    if (!skip_mark(cursor, '"')) return NULL;
    Column *members_end = skip_column(object);
    Span rest = {cursor->at, cursor->last - cursor->at};
    if (expected < members_end && starts_with(rest, expected->key) && rest.at[expected->key.size] == '"') {
        cursor->at += expected->key.size + 1;
        return expected;
    }
    Buffer *key = &cursor->key;
    key->size = 0;
    if (!read_string(cursor, key)) return NULL;
    for (Column *member = first_child(object); member < members_end; member = skip_column(member)) {
        if (member->key.size == key->size && memcmp(member->key.at, key->data, key->size) == 0) return member;
    }
    return NULL;
}

/* Whether a numeral may be a LONG_FLOAT of core/cell_kinds.py, and is not just a float as programs print it. */
static bool may_lose_digits(const Numeral *numeral) {
    bool has_18_digits = numeral->digit_count > MOST_HELD_DIGITS || numeral->digits >= 100000000000000000;
    i64 whole_digits = numeral->digit_count + numeral->exponent;
    if (!has_18_digits && whole_digits < 9) return false;
    double value;
    if (!convert_to_double(numeral, &value)) return true;
    u8 printed[PADDING];
    i64 printed_size = write_double(printed, value) - printed;
    return printed_size != numeral->text.size || memcmp(printed, numeral->text.at, printed_size) != 0;
}

INLINE bool read_number(Cursor *cursor, Column *column) {
    Numeral numeral;
    if (!read_numeral(cursor->at, '.', &numeral)) return false;
    cursor->at += numeral.text.size;
    if (numeral.is_whole) {
        /* To Python a whole number is an integer, even among floats. So -0 is 0, and a long one may not fit. */
        if (column->type == FLOATS && numeral.digit_count > MOST_EXACT_DIGITS) return false;
        numeral.is_negative &= numeral.digits > 0;
        column->integer_count++;
    } else if (RARELY(numeral.digit_count > MOST_EXACT_DIGITS) && may_lose_digits(&numeral)) {
        return false;
    }
    return append_number(column, &numeral);
}

static bool read_object(Cursor *cursor, Column *object, bool may_lack_keys);
static bool read_list(Cursor *cursor, Column *list);

/* Reads a null or a value of the column's type, and appends it. */
INLINE bool read_value(Cursor *cursor, Column *column) {
    if (peek(cursor) == 'n') return skip_word(cursor, "null") && append_null(column);
    switch (column->type) {
    case INTEGERS:
    case FLOATS:
        return read_number(cursor, column);
    case BOOLEANS:
        if (skip_word(cursor, "true")) return append_value(column, true, 1);
        return skip_word(cursor, "false") && append_value(column, true, 0);
    case STRINGS:
        if (!skip_mark(cursor, '"') || !read_string(cursor, &column->text)) return false;
        return append_value(column, true, column->text.size);
    case LISTS:
        return read_list(cursor, column);
    case STRUCTS:
        return read_object(cursor, column, false);
    default:
        return false;
    }
}

static bool read_list(Cursor *cursor, Column *list) {
    Column *items = first_child(list);
    if (!skip_mark(cursor, '[')) return false;
    if (peek(cursor) != ']') {
        do {
            if (!read_value(cursor, items)) return false;
        } while (skip_mark(cursor, ','));
    }
    return skip_mark(cursor, ']') && append_value(list, true, items->count);
}

/* Reads an object and appends a value to each of its members. With `may_lack_keys`, an absent key gives a null. */
static bool read_object(Cursor *cursor, Column *object, bool may_lack_keys) {
    if (!skip_mark(cursor, '{')) return false;
    Column *expected = first_child(object);
    do {
        Column *member = read_key(cursor, object, expected);
        if (!member) return false;
        bool is_repeated = member->count > object->count;
        if (is_repeated || !skip_mark(cursor, ':') || !read_value(cursor, member)) return false;
        expected = skip_column(member);
    } while (skip_mark(cursor, ','));

    for (Column *member = first_child(object); member < skip_column(object); member = skip_column(member)) {
        bool is_absent = member->count == object->count;
        if (!is_absent) continue;
        if (!may_lack_keys || !append_null(member)) return false;
        member->absent_count++;
    }
    return skip_mark(cursor, '}') && append_value(object, true, 0);
}

/* Reads a record that holds one object, and then only white space up to its final LF. */
INLINE bool read_record(Cursor *cursor, Span record, Column *object) {
    if (record.size == 0 || record.at[record.size - 1] != '\n') return false;
    cursor->at = record.at;
    cursor->last = record.at + record.size - 1;
    return read_object(cursor, object, true) && peek(cursor) == '\n' && cursor->at == cursor->last;
}

/* Appends each record to `columns[0]`, which is a column of objects. The text must be valid UTF-8. */
EXPORT i64 parse_json(const Texts *records, Column *columns) {
    Cursor cursor = {0};
    bool is_parsed = true;
    for (i64 row = 0; row < records->count && is_parsed; row++) {
        is_parsed = read_record(&cursor, text_at(records, row), columns);
    }
    free(cursor.key.data);
    return is_parsed ? 0 : DECLINED;
}
