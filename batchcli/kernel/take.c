/* Moves rows. In a shuffle each is a cache miss, so they are fetched some rows ahead. Nothing here needs padding. */
#include "kernel.h"

enum { AHEAD = 12, MOST_FETCHED = 512, CACHE_LINE = 64, LONGEST_INLINE = 12, TILE_ROWS = 128 };

/* Arrow's view of a string. A short one lies in the view itself, from `prefix` on. */
typedef struct { int32_t size; u8 prefix[4]; int32_t buffer, offset; } View;

/* One column's cells, where they are and where they go. */
typedef struct { const u8 *from; i64 from_stride; u8 *to; i64 to_stride, width; } Move;

INLINE void fetch(const u8 *at, i64 size) {
    for (i64 offset = 0; offset < size && offset < MOST_FETCHED; offset += CACHE_LINE) __builtin_prefetch(at + offset);
    __builtin_prefetch(at + size);
}

INLINE const u8 *text_of(const View *view, const u8 *const *buffers) {
    return view->size > LONGEST_INLINE ? buffers[view->buffer] + view->offset : (const u8 *)view + sizeof view->size;
}

/* Views of the texts in buffer 0. */
EXPORT void make_views(const Texts *texts, View *views) {
    for (i64 nth = 0; nth < texts->count; nth++) {
        Span text = text_at(texts, nth);
        View view = {.size = (int32_t)text.size};
        if (text.size <= LONGEST_INLINE) memcpy((u8 *)&view + sizeof view.size, text.at, text.size);
        else memcpy(view.prefix, text.at, 4), view.offset = (int32_t)texts->offsets[nth];
        views[nth] = view;
    }
}

/* The first half of taking text: the views of these rows, and the offsets that their text will have. */
EXPORT void take_views(const View *views, const i64 *rows, i64 count, View *taken, i64 *offsets) {
    offsets[0] = 0;
    for (i64 nth = 0; nth < count; nth++) {
        if (nth + 2 * AHEAD < count) __builtin_prefetch(views + rows[nth + 2 * AHEAD]);
        taken[nth] = views[rows[nth]];
        offsets[nth + 1] = offsets[nth] + taken[nth].size;
    }
}

EXPORT void copy_views(const View *views, i64 count, const u8 *const *buffers, u8 *out) {
    for (i64 nth = 0; nth < count; out += views[nth++].size) {
        if (nth + AHEAD < count) fetch(text_of(views + nth + AHEAD, buffers), views[nth + AHEAD].size);
        memcpy(out, text_of(views + nth, buffers), views[nth].size);
    }
}

EXPORT void take_fixed(const u8 *matrix, i64 width, const i64 *rows, i64 count, u8 *out) {
    for (i64 nth = 0; nth < count; nth++) {
        if (nth + AHEAD < count) fetch(matrix + rows[nth + AHEAD] * width, width);
        memcpy(out + nth * width, matrix + rows[nth] * width, width);
    }
}

INLINE void move_tile(Move move, i64 start, i64 stop, i64 width) {
    for (i64 row = start; row < stop; row++) memcpy(move.to + row * move.to_stride, move.from + row * move.from_stride, width);
}

/* Columns to rows or rows to columns, a few rows at a time so that they stay in the cache. */
EXPORT void move_cells(const Move *moves, i64 count, i64 rows) {
    for (i64 start = 0; start < rows; start += TILE_ROWS) {
        i64 stop = start + TILE_ROWS < rows ? start + TILE_ROWS : rows;
        for (const Move *move = moves; move < moves + count; move++) {
            if (move->width == 8) move_tile(*move, start, stop, 8);
            else if (move->width == 4) move_tile(*move, start, stop, 4);
            else if (move->width == 1) move_tile(*move, start, stop, 1);
            else move_tile(*move, start, stop, move->width);
        }
    }
}
