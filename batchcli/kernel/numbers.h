/* Converts numbers to text and back. The parts that most numerals need are here, so that they are inlined. */
#pragma once

#include "kernel.h"

/* The character 0 in each of eight bytes. */
static const u64 ZERO_DIGITS = 0x3030303030303030;

/* Any run of this many digits fits in 64 bits. */
enum { MOST_HELD_DIGITS = 19 };

/* A number as it was written. Its magnitude is digits * 10^exponent, unless there are too many digits to hold. */
typedef struct {
    u64 digits;
    i64 digit_count;
    i64 exponent;
    bool is_negative;
    bool is_whole; /* it has no decimal mark and no exponent */
    Span text;
} Numeral;

/* Each of these returns the end of the text that it wrote, and may touch PADDING bytes. A float must be finite. */
u8 *write_unsigned(u8 *out, u64 value);
u8 *write_double(u8 *out, double value);
u8 *write_single(u8 *out, float value);

/* Returns the absolute value of a numeral that one floating-point operation can't convert. The result is -1 if the
 * value is beyond the range of a double, or the text is very long. */
double convert_long_numeral(Span text, u64 digits, i64 digit_count, i64 exponent);

/* Appends a run of digits to `value`, which may overflow, and returns the end of the run. It takes up to eight digits
 * at a time, which saves a branch for each. */
INLINE const u8 *read_digits(const u8 *at, u64 *value) {
    static const u32 scales[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    int count = 8;
    while (count == 8 && is_digit(*at)) {
        count = lowest_bit(find_non_digits(at) | 1 << 8);
        u64 bytes;
        memcpy(&bytes, at, 8);
        /* The shift drops the bytes after the run, and puts zeros before it. Neighbours are then joined in pairs. */
        u64 ones = (bytes ^ ZERO_DIGITS) << (8 * (8 - count));
        u64 twos = (ones * 10 + (ones >> 8)) & 0x00FF00FF00FF00FF;
        u64 fours = (twos * 100 + (twos >> 16)) & 0x0000FFFF0000FFFF;
        u32 eight = (u32)(fours * 10000 + (fours >> 32));
        *value = *value * scales[count] + eight;
        at += count;
    }
    return at;
}

/* Reads the number at `start` into `numeral`. Returns false unless it has JSON's syntax, with this decimal mark. */
INLINE bool read_numeral(const u8 *start, u8 decimal, Numeral *numeral) {
    bool is_negative = *start == '-';
    const u8 *first_digit = start + is_negative;
    u64 digits = *first_digit - '0';
    if (digits > 9) return false;
    const u8 *whole_end = read_digits(first_digit + 1, &digits);
    i64 is_below_one = *first_digit == '0';
    i64 digit_count = whole_end - first_digit - is_below_one;
    bool has_leading_zero = is_below_one & (digit_count > 0);
    if (has_leading_zero) return false;

    const u8 *at = whole_end;
    i64 exponent = 0;
    if (*at == decimal) {
        const u8 *decimals = at + 1;
        at = read_digits(decimals, &digits);
        if (at == decimals) return false;
        exponent = decimals - at;
        digit_count += at - decimals;
        /* The zeros that open 0.000123 take no room in `digits`. */
        for (const u8 *zero = decimals; digit_count > MOST_HELD_DIGITS && is_below_one && *zero == '0'; zero++) {
            digit_count--;
        }
    }
    if (lower_case(*at) == 'e') {
        bool is_power_negative = at[1] == '-';
        const u8 *power_digits = at + 1 + (is_power_negative | (at[1] == '+'));
        u64 power = 0;
        at = read_digits(power_digits, &power);
        if (at == power_digits || at - power_digits > 3) return false;
        exponent += is_power_negative ? -(i64)power : (i64)power;
    }
    *numeral = (Numeral){digits, digit_count, exponent, is_negative, at == whole_end, {start, at - start}};
    return true;
}

/* Reads a cell into `numeral`. Returns false unless the whole cell is one number. */
INLINE bool read_cell_numeral(Span cell, u8 decimal, Numeral *numeral) {
    return read_numeral(cell.at, decimal, numeral) && numeral->text.size == cell.size;
}

/* Returns -1 or 1, without a branch, since the signs in a column are often random. */
INLINE int sign_of(const Numeral *numeral) { return 1 - 2 * numeral->is_negative; }

/* Sets `value` to the double nearest to a numeral. Returns false where `convert_long_numeral` gives up. */
INLINE bool convert_to_double(const Numeral *numeral, double *value) {
    static const double exact_powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                          1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    i64 exponent = numeral->exponent;
    double magnitude;
    if (numeral->digit_count <= MOST_HELD_DIGITS && numeral->digits <= (u64)1 << 53 && llabs(exponent) <= 22) {
        /* The digits and the power of ten are both exact as doubles, so one operation rounds correctly. */
        double digits = (double)(i64)numeral->digits;
        magnitude = exponent < 0 ? digits / exact_powers[-exponent] : digits * exact_powers[exponent];
    } else {
        magnitude = convert_long_numeral(numeral->text, numeral->digits, numeral->digit_count, exponent);
        if (magnitude < 0) return false;
    }
    *value = magnitude * sign_of(numeral);
    return true;
}
