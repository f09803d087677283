/* Finds similar texts. similarity/near.py explains the method, and has the same three steps in NumPy. */
#include "kernel.h"

enum { PIECE = 5, MOST_BINS = 256 };
static const u64 STEP = 0x9E3779B97F4A7C15u, EMPTY = UINT64_MAX;

/* The last step of SplitMix64, after which each bit depends on all. */
INLINE u64 scramble(u64 word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
    word = (word ^ word >> 27) * 0x94D049BB133111EBu;
    return word ^ word >> 31;
}

INLINE u64 bin_of(u64 hash, i64 bins) { return (hash >> 32) * (u64)bins >> 32; }

/* Walks over the pieces of a text of valid UTF-8. The last five characters lie in `recent`, at 21 bits each. */
typedef struct { const u8 *at, *end; u128 recent; i64 characters; } Pieces;

INLINE Pieces pieces_of(Span text) { return (Pieces){.at = text.at, .end = text.at + text.size}; }

INLINE u32 next_character(Pieces *pieces) {
    u32 character = *pieces->at++;
    if (character < 0x80) return character;
    int following = character >= 0xF0 ? 3 : character >= 0xE0 ? 2 : 1;
    character &= 0x3Fu >> following;
    while (following-- && pieces->at < pieces->end) character = character << 6 | (*pieces->at++ & 0x3Fu);
    return character;
}

/* Gives the hash of the next piece, or false at the end. A text that is shorter than a piece is one piece. */
INLINE bool next_piece(Pieces *pieces, u64 *hash) {
    if (pieces->at == pieces->end) return false;
    do {
        pieces->recent = pieces->recent << 21 | (next_character(pieces) + 1);
        pieces->characters++;
    } while (pieces->characters < PIECE && pieces->at < pieces->end);
    u64 last_three = (u64)pieces->recent & ((1ull << 63) - 1);
    u64 first_two = (u64)(pieces->recent >> 63) & ((1ull << 42) - 1);
    *hash = scramble(last_three + scramble(first_two + STEP));
    return true;
}

/* Writes `bins` bytes for each text. Those of an empty text are 0. */
EXPORT void sign_texts(const Texts *texts, i64 bins, u8 *signatures) {
    for (i64 nth = 0; nth < texts->count; nth++, signatures += bins) {
        Pieces pieces = pieces_of(text_at(texts, nth));
        if (pieces.at == pieces.end) {
            memset(signatures, 0, bins);
            continue;
        }
        u64 least[MOST_BINS], hash;
        memset(least, 0xFF, sizeof least);
        while (next_piece(&pieces, &hash)) {
            u64 *own = least + bin_of(hash, bins);
            /* Halving keeps a hash from being taken for EMPTY. */
            *own = hash >> 1 < *own ? hash >> 1 : *own;
        }
        for (i64 bin = 0; bin < bins; bin++) {
            u64 found = least[bin];
            for (u64 attempt = 1; found == EMPTY; attempt++) found = least[bin_of(scramble(attempt * STEP + bin), bins)];
            signatures[bin] = (u8)scramble(found + bin);
        }
    }
}

INLINE i64 count_equal(const u8 *first, const u8 *second, i64 size) {
    typedef u8 Vector __attribute__((vector_size(16)));
    Vector equal = {0}, own, other;
    for (i64 start = 0; start < size; start += sizeof own) {
        memcpy(&own, first + start, sizeof own);
        memcpy(&other, second + start, sizeof other);
        equal -= (Vector)(own == other);
    }
    i64 count = 0;
    for (size_t lane = 0; lane < sizeof equal; lane++) count += equal[lane];
    return count;
}

/* For each query, chooses among targets[start..stop] the first that has the most equal bytes, at least `least_equal`,
 * and another group. It is -1 if there is none. `bins` is a multiple of 16. */
EXPORT void choose_partners(const u8 *signatures, i64 bins, const i64 *groups, const i64 *targets, const i64 *queries,
                            const i64 *starts, const i64 *stops, i64 count, i64 least_equal, i64 *partners) {
    for (i64 nth = 0; nth < count; nth++) {
        i64 query = queries[nth], most = least_equal - 1;
        partners[nth] = -1;
        for (i64 place = starts[nth]; place < stops[nth] && most < bins; place++) {
            i64 target = targets[place];
            if (groups[target] == groups[query]) continue;
            i64 equal = count_equal(signatures + query * bins, signatures + target * bins, bins);
            if (equal > most) most = equal, partners[nth] = target;
        }
    }
}

/* Counts, for each pair of texts, the distinct pieces that both have and that either has. */
EXPORT i64 compare_texts(const Texts *firsts, const Texts *seconds, i64 *shared, i64 *total) {
    u64 *hashes = NULL;
    u8 *owners = NULL; /* for each slot of `hashes`: 0 if it is free, else a bit for each text that has the piece */
    u64 capacity = 0;
    for (i64 nth = 0; nth < firsts->count; nth++) {
        Span pair[] = {text_at(firsts, nth), text_at(seconds, nth)};
        u64 slots = 16, hash;
        while (slots < 2 * (u64)(pair[0].size + pair[1].size)) slots *= 2;
        if (slots > capacity) {
            free(hashes);
            capacity = slots;
            hashes = malloc(slots * (sizeof *hashes + sizeof *owners));
            if (!hashes) return NO_MEMORY;
            owners = (u8 *)(hashes + slots);
        }
        memset(owners, 0, slots);
        shared[nth] = total[nth] = 0;
        for (int side = 0; side < 2; side++) {
            for (Pieces pieces = pieces_of(pair[side]); next_piece(&pieces, &hash);) {
                u64 slot = hash & (slots - 1);
                while (owners[slot] && hashes[slot] != hash) slot = (slot + 1) & (slots - 1);
                total[nth] += !owners[slot];
                shared[nth] += side == 1 && owners[slot] == 1;
                hashes[slot] = hash;
                owners[slot] |= 1 << side;
            }
        }
    }
    free(hashes);
    return 0;
}
