/* Copies rows into the order of a plan, and cells between columns and rows. No input here needs padding.
 *
 * In a shuffle each row is a cache miss, so rows are prefetched some way ahead of the one that is being copied. */
#include "kernel.h"

enum { ROWS_AHEAD = 12, MOST_PREFETCHED_BYTES = 512, CACHE_LINE = 64, LONGEST_INLINE = 12, TILE_ROWS = 128 };

/* Arrow's view of a string. One of at most LONGEST_INLINE bytes lies in the view itself, from `prefix` on. */
typedef struct {
    int32_t size;
    u8 prefix[4];
    int32_t buffer;
    int32_t offset;
} View;

/* Where the cells of one column lie, and where they go. Each cell has `width` bytes. */
typedef struct {
    const u8 *from;
    i64 from_stride;
    u8 *to;
    i64 to_stride;
    i64 width;
} Move;

INLINE void prefetch(const u8 *at, i64 size) {
    for (i64 offset = 0; offset < size && offset < MOST_PREFETCHED_BYTES; offset += CACHE_LINE) {
        __builtin_prefetch(at + offset);
    }
    __builtin_prefetch(at + size);
}

INLINE const u8 *locate_text(const View *view, const u8 *const *buffers) {
    if (view->size > LONGEST_INLINE) return buffers[view->buffer] + view->offset;
    return (const u8 *)view + sizeof view->size;
}

/* Writes a view of each text. The views name the texts' own data as buffer 0. */
EXPORT void make_views(const Texts *texts, View *views) {
    for (i64 index = 0; index < texts->count; index++) {
        Span text = text_at(texts, index);
        View view = {.size = (int32_t)text.size};
        if (text.size <= LONGEST_INLINE) {
            memcpy((u8 *)&view + sizeof view.size, text.at, text.size);
        } else {
            memcpy(view.prefix, text.at, sizeof view.prefix);
            view.offset = (int32_t)texts->offsets[index];
        }
        views[index] = view;
    }
}

/* Writes the views of `rows` to `taken`, and the offsets that their texts will have once `copy_views` has run. */
EXPORT void take_views(const View *views, const i64 *rows, i64 count, View *taken, i64 *offsets) {
    offsets[0] = 0;
    for (i64 index = 0; index < count; index++) {
        i64 ahead = index + 2 * ROWS_AHEAD;
        if (ahead < count) __builtin_prefetch(views + rows[ahead]);
        taken[index] = views[rows[index]];
        offsets[index + 1] = offsets[index] + taken[index].size;
    }
}

/* Copies the texts of the views end to end. */
EXPORT void copy_views(const View *views, i64 count, const u8 *const *buffers, u8 *out) {
    for (i64 index = 0; index < count; index++) {
        i64 ahead = index + ROWS_AHEAD;
        if (ahead < count) prefetch(locate_text(&views[ahead], buffers), views[ahead].size);
        memcpy(out, locate_text(&views[index], buffers), views[index].size);
        out += views[index].size;
    }
}

/* Copies `rows` out of a matrix whose rows have `width` bytes. */
EXPORT void take_fixed(const u8 *matrix, i64 width, const i64 *rows, i64 count, u8 *out) {
    for (i64 index = 0; index < count; index++) {
        i64 ahead = index + ROWS_AHEAD;
        if (ahead < count) prefetch(matrix + rows[ahead] * width, width);
        memcpy(out + index * width, matrix + rows[index] * width, width);
    }
}

INLINE void move_tile(Move move, i64 start, i64 stop, i64 width) {
    for (i64 row = start; row < stop; row++) {
        memcpy(move.to + row * move.to_stride, move.from + row * move.from_stride, width);
    }
}

/* Does `count` moves, from columns to rows or back. It takes a tile of rows at a time, which stays in the cache. */
EXPORT void move_cells(const Move *moves, i64 count, i64 rows) {
    for (i64 start = 0; start < rows; start += TILE_ROWS) {
        i64 stop = start + TILE_ROWS < rows ? start + TILE_ROWS : rows;
        for (const Move *move = moves; move < moves + count; move++) {
            /* With a constant width, each memcpy becomes a single load and store. */
            if (move->width == 8) move_tile(*move, start, stop, 8);
            else if (move->width == 4) move_tile(*move, start, stop, 4);
            else if (move->width == 1) move_tile(*move, start, stop, 1);
            else move_tile(*move, start, stop, move->width);
        }
    }
}
