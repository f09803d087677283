/* From a record's bytes to a cell's content: without its padding and quotes, and empty if it is missing. */
#pragma once

#include "kernel.h"

INLINE Span without_line_end(Span record) {
    record.size -= record.size > 0;
    record.size -= record.size > 0 && record.at[record.size - 1] == '\r';
    return record;
}

INLINE u32 *new_starts(const Dialect *dialect, i64 records) {
    return malloc((records * (dialect->width + 1) + PADDING) * sizeof(u32));
}

INLINE Span cells_between(const u8 *record, const u32 *starts, i64 first, i64 last) {
    return (Span){record + starts[first], (i64)starts[last + 1] - starts[first] - 1};
}

INLINE bool is_blank(u8 byte) { return byte == ' ' || byte == '\t'; }

/* Without blanks at either end, and if asked, without no-break spaces. */
INLINE Span trimmed(Span cell, bool no_break_too) {
    const u8 *at = cell.at, *end = at + cell.size;
    if (at < end && (int8_t)at[0] > ' ' && (int8_t)end[-1] > ' ') return cell;
    for (;;) {
        if (at < end && is_blank(*at)) at++;
        else if (at < end && is_blank(end[-1])) end--;
        else if (no_break_too && end - at > 1 && at[0] == 0xC2 && at[1] == 0xA0) at += 2;
        else if (no_break_too && end - at > 1 && end[-2] == 0xC2 && end[-1] == 0xA0) end -= 2;
        else return (Span){at, end - at};
    }
}

INLINE bool starts_with(Span text, Span start) {
    if (start.size > 16) return text.size >= start.size && !memcmp(text.at, start.at, start.size);
    return (text.size >= start.size) & (lowest_bit(~BITS(load(text.at) == load(start.at))) >= start.size);
}

INLINE bool is_sentinel(Span cell, const Dialect *dialect) {
    for (i64 nth = 0; nth < dialect->sentinel_count; nth++) {
        const Sentinel *sentinel = &dialect->sentinels[nth];
        if (!starts_with(cell, sentinel->text)) continue;
        i64 at = sentinel->text.size;
        if (sentinel->is_whole && at < cell.size && (cell.at[at] == '.' || cell.at[at] == ','))
            do at++; while (at < cell.size && cell.at[at] == '0');
        if (at == cell.size) return true;
    }
    return false;
}

/* In a cell that `is_quoted`, each quote is still doubled. */
INLINE Span content_of(Span cell, const Dialect *dialect, bool *is_quoted) {
    if (dialect->padded) cell = trimmed(cell, false);
    *is_quoted = cell.at[0] == '"' && dialect->quoting && cell.size > 1;
    if (*is_quoted) cell = (Span){cell.at + 1, cell.size - 2};
    if (dialect->trim | dialect->sentinel_count) {
        Span bare = trimmed(cell, true);
        if (is_sentinel(bare, dialect)) cell.size = 0;
        else if (dialect->trim) cell = bare;
    }
    return cell;
}
