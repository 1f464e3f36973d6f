"""Reads ISO 8601 dates and times with TensorFlow's own ops.

An export cannot call Python, so the text is taken apart by regular expressions, and the calendar is
integer arithmetic. `steps.decoded` calls this for a time that a request sends as text.
"""

from __future__ import annotations

import tensorflow as tf

from inputfns.pipeline.columns.casts import NANOSECONDS
from inputfns.serving.values import checked

_DATE = r"\d{4}-\d\d-\d\d"
# The hour, minute, second and fraction, and then the zone's sign, hours and minutes.
_TIME = r"(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?(?:Z|([+-])(\d\d):?(\d\d)?)?)?"
_MONTH_DAYS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]


def counted_time(texts: tf.Tensor, unit: str, name: str) -> tf.Tensor:
    """Return each text's time as an int64 count of `unit` since 1970 in UTC, rounded down.

    In seconds, "1970-01-02" and "1970-01-02T01:00+01:00" both give 86,400. Empty text gives 0, and
    the caller marks it as a null. Any other text that is no valid time fails the request, with a
    message that names the column `name`.
    """
    shape, texts = tf.shape(texts), tf.reshape(texts, [-1])
    texts = tf.where(tf.equal(texts, ""), "1970-01-01", texts)
    message = f"column {name!r} must be a date or time such as 2024-05-31T09:30:00Z, not"
    is_bad = ~tf.strings.regex_full_match(texts, _DATE + _TIME)
    texts = checked(texts, is_bad, message, tf.boolean_mask(texts, is_bad))

    def number(text: tf.Tensor) -> tf.Tensor:
        # The leading zero makes an absent part, which is empty, count as 0.
        return tf.strings.to_number("0" + text, tf.int64)

    def part(group: int) -> tf.Tensor:
        """Return each text's match for a group of `_TIME`, or empty text if it has none.

        The groups 1 to 4 are the hour, minute, second and fraction. The groups 5 to 7 are the
        zone's sign, hours and minutes.
        """
        return tf.strings.regex_replace(texts, f"^{_DATE}{_TIME}$", f"\\{group}")

    year, month, day = (
        number(tf.strings.substr(texts, *span)) for span in [(0, 4), (5, 2), (8, 2)]
    )
    hour, minute, second, zone_hours, zone_minutes = (number(part(n)) for n in (1, 2, 3, 6, 7))
    is_leap = (year % 4 < 1) & ((year % 100 > 0) | (year % 400 < 1))
    last_day = tf.gather(tf.constant(_MONTH_DAYS, tf.int64), (month - 1) % 12)
    last_day += tf.cast(is_leap & tf.equal(month, 2), tf.int64)
    is_bad = (month < 1) | (month > 12) | (day < 1) | (day > last_day)
    is_bad |= (hour > 23) | (minute > 59) | (second > 59) | (zone_hours > 23) | (zone_minutes > 59)
    day = checked(day, is_bad, message, tf.boolean_mask(texts, is_bad))

    # Years are counted from March, so that a leap day is the last of its year.
    year, month = year - tf.cast(month < 3, tf.int64), (month + 9) % 12
    # March is now month 0, and (153 * month + 2) // 5 counts the days before a month: 0, 31, 61...
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    zone = 60 * zone_hours + zone_minutes
    # 719,469 is the value of `days` for 1970-01-01, and a day has 1,440 minutes.
    minutes = (
        1440 * (days - 719_469) + 60 * hour + minute - tf.where(tf.equal(part(5), "-"), -zone, zone)
    )
    seconds, unit_ns = 60 * minutes + second, NANOSECONDS[unit]
    if unit_ns >= 10**9:
        return tf.reshape(seconds // (unit_ns // 10**9), shape)
    # The fraction is padded or cut to 9 digits, so that ".5" gives 500,000,000 nanoseconds.
    nanoseconds = number(tf.strings.substr(part(4) + "0" * 9, 0, 9))
    return tf.reshape(seconds * (10**9 // unit_ns) + nanoseconds // unit_ns, shape)
