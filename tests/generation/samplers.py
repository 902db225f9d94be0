"""A language model that is a table, and a sampler with a slot for each kind of slip. Both are NumPy."""

import numpy as np

VOCABULARY, PROMPT, NEW = 48, [5, 17, 30, 9], 12
_TABLES = np.random.default_rng(0).normal(0, 1.2, (3, VOCABULARY, VOCABULARY)).astype(np.float32)


def model(ids):
    """Each position's logits follow from its token and the two before."""
    row = np.pad(np.asarray(ids)[0], (2, 0))
    return (_TABLES[0][row[2:]] + _TABLES[1][row[1:-1]] + _TABLES[2][row[:-2]])[None]


def next_logits(ids):
    *_, c, b, a = [0, 0, *ids[-3:]]
    return (_TABLES[0][a] + _TABLES[1][b] + _TABLES[2][c]).astype(np.float64)


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def only(logits, kept):
    masked = np.full_like(logits, -np.inf)
    masked[kept] = logits[kept]
    return masked


def temperature(value):
    return lambda logits, ids: logits / value


def top_k(k):
    return lambda logits, ids: only(logits, np.argsort(-logits)[:k])


def top_p(p, extra=0):
    def stage(logits, ids):
        order = np.argsort(-logits)
        size = np.searchsorted(softmax(logits)[order].cumsum(), p) + 1
        return only(logits, order[: max(1, size + extra)])

    return stage


def min_p(share):
    return lambda logits, ids: only(logits, logits >= logits.max() + np.log(share))


def penalty(value, *, signed=True, start=0):
    def stage(logits, ids):
        seen = list(set(ids[start:]))
        logits[seen] = np.where((logits[seen] > 0) | (not signed), logits[seen] / value, logits[seen] * value)
        return logits

    return stage


def without(*tokens):
    return lambda logits, ids: only(logits, ~np.isin(np.arange(VOCABULARY), tokens))


def pick(logits, uniform=None):
    uniform = np.random.random() if uniform is None else uniform
    return int(np.searchsorted(softmax(logits).cumsum(), uniform * (1 - 1e-12), side="right"))


def best(logits):
    return int(logits.argmax())


def loop(*stages, choose=pick, read=next_logits, end=None, keep_end=True, new=NEW):
    def generate(prompt):
        ids = list(prompt)
        for _ in range(new):
            logits = read(ids)
            for stage in stages:
                logits = stage(logits, ids)
            token = choose(logits)
            if token == end:
                return [*ids, token] if keep_end else ids
            ids.append(token)
        return ids

    return generate
