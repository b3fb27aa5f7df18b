VERSION = "5.27"


def verdict_on(k, n):
    return "exact"
