/* Takes a cell's content out of a record's bytes. The content has no padding or quotes, and is empty if missing. */
#pragma once

#include "kernel.h"

/* Returns a record without its final LF or CRLF. */
INLINE Span strip_line_end(Span record) {
    record.size -= record.size > 0;
    record.size -= record.size > 0 && record.at[record.size - 1] == '\r';
    return record;
}

/* Allocates room for what `split_record` writes about this many records. */
INLINE u32 *allocate_starts(const Dialect *dialect, i64 record_count) {
    return malloc((record_count * (dialect->width + 1) + PADDING) * sizeof(u32));
}

/* Returns the bytes from the start of cell `first` to the end of cell `last`. `starts` comes from `split_record`. */
INLINE Span slice_cells(const u8 *record, const u32 *starts, i64 first, i64 last) {
    return (Span){record + starts[first], (i64)starts[last + 1] - starts[first] - 1};
}

INLINE bool is_blank(u8 byte) { return byte == ' ' || byte == '\t'; }

INLINE bool is_no_break_space(const u8 *at) { return at[0] == 0xC2 && at[1] == 0xA0; }

/* Whether a byte is ASCII, and neither a space nor a control character. */
INLINE bool is_visible_ascii(u8 byte) { return (int8_t)byte > ' '; }

/* Returns a cell without the blanks at its ends. With `no_break_too`, no-break spaces count as blanks. */
INLINE Span trim_blanks(Span cell, bool no_break_too) {
    const u8 *at = cell.at;
    const u8 *end = at + cell.size;
    if (at < end && is_visible_ascii(at[0]) && is_visible_ascii(end[-1])) return cell;
    for (;;) {
        if (at < end && is_blank(*at)) at++;
        else if (at < end && is_blank(end[-1])) end--;
        else if (no_break_too && end - at > 1 && is_no_break_space(at)) at += 2;
        else if (no_break_too && end - at > 1 && is_no_break_space(end - 2)) end -= 2;
        else return (Span){at, end - at};
    }
}

/* Returns how many bytes at the start of two vectors are equal. */
INLINE i64 count_common_prefix(Vector first, Vector second) { return lowest_bit(~BITS(first == second)); }

INLINE bool starts_with(Span text, Span prefix) {
    if (prefix.size > 16) return text.size >= prefix.size && memcmp(text.at, prefix.at, prefix.size) == 0;
    i64 common = count_common_prefix(load_vector(text.at), load_vector(prefix.at));
    return (text.size >= prefix.size) & (common >= prefix.size);
}

/* Whether a trimmed cell is one of the dialect's words for a missing value. */
INLINE bool is_sentinel(Span cell, const Dialect *dialect) {
    for (i64 index = 0; index < dialect->sentinel_count; index++) {
        const Sentinel *sentinel = &dialect->sentinels[index];
        if (!starts_with(cell, sentinel->text)) continue;
        i64 matched = sentinel->text.size;
        if (sentinel->is_whole && matched < cell.size && (cell.at[matched] == '.' || cell.at[matched] == ',')) {
            matched++;
            while (matched < cell.size && cell.at[matched] == '0') matched++;
        }
        if (matched == cell.size) return true;
    }
    return false;
}

/* Returns a cell's content, and sets `is_quoted`. In the content of a quoted cell, each quote is still doubled. */
INLINE Span extract_content(Span cell, const Dialect *dialect, bool *is_quoted) {
    if (dialect->padded) cell = trim_blanks(cell, false);
    *is_quoted = cell.at[0] == '"' && dialect->quoting && cell.size > 1;
    if (*is_quoted) cell = (Span){cell.at + 1, cell.size - 2};
    if (dialect->trim | dialect->sentinel_count) {
        Span trimmed = trim_blanks(cell, true);
        if (is_sentinel(trimmed, dialect)) cell.size = 0;
        else if (dialect->trim) cell = trimmed;
    }
    return cell;
}

/* Whether a trimmed cell of a number column is missing. The survey has shown that such a column holds only numbers
 * and words for a missing value, and every number ends in a digit. */
INLINE bool is_missing_number(Span cell) { return cell.size == 0 || !is_digit(cell.at[cell.size - 1]); }
