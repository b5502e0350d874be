"""Raw records to arrays of tokens, a chunk at a time and on all of the node's cores."""

import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lightning_seqpar.recipes.data.records import Example, Renderer
from lightning_seqpar.recipes.data.tokenizing import Document
from lightning_seqpar.recipes.data.values import DataError

# A record's file and line, and the record.
type Placed = tuple[str, dict[str, Any] | str]

_CHUNK_CHARACTERS, _MOST_WORKERS = 1 << 18, 32
# Less work than this is done before workers would have started.
_SECONDS_ALONE = 0.5
# Set in a worker only.
_renderer: Renderer


class Prepared(NamedTuple):
    """A chunk of records. In `arrays`, its usable ones are numbered from 0."""

    record_count: int
    arrays: dict[str, Any]
    # Each warning with the place of its record.
    notes: list[tuple[str, str]]
    stop_tokens: list[str]
    # Whether anything has read each field.
    fields: dict[str, bool]


def prepare(records: Iterable[Placed], renderer: Renderer) -> Iterator[Prepared]:
    """In order."""
    for result in _results(_chunks(records), renderer):
        if isinstance(result, DataError):
            raise result
        yield result


def _results(chunks: Iterator[list[Placed]], renderer: Renderer) -> Iterator[Prepared | DataError]:
    # Workers are forked, since importing the library would take each of them seconds.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if can_fork else 1
    until = time.monotonic() + _SECONDS_ALONE
    for chunk in chunks:
        yield _prepare_chunk(chunk, renderer)
        # A text file needs no Python for each record, and the tokenizer has threads of its own.
        if workers > 1 and time.monotonic() >= until and not isinstance(chunk[-1][1], str):
            break
    else:
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (renderer,)) as pool:
        pending = deque[Future]()
        for chunk in chunks:
            pending.append(pool.submit(_prepare_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _adopt(renderer: Renderer) -> None:
    global _renderer
    _renderer = renderer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads do not survive a fork.


def _prepare_in_worker(chunk: list[Placed]) -> Prepared | DataError:
    return _prepare_chunk(chunk, _renderer)


def _chunks(records: Iterable[Placed]) -> Iterator[list[Placed]]:
    chunk, size = [], 0
    for placed in records:
        chunk.append(placed)
        size += len(str(placed[1])) + 16  # Even the shortest record costs some memory.
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _prepare_chunk(chunk: list[Placed], renderer: Renderer) -> Prepared | DataError:
    """A bad record's error is returned: one that a worker raises arrives as a fault in the code would."""
    examples, notes = list[Example](), list[tuple[str, str]]()
    for place, record in chunk:
        try:
            examples += filter(None, [_example(record, renderer)])
        except DataError as error:
            return DataError(f"{place} {error}")
        notes += [(note, place) for note in sorted(renderer.notes)]
    documents = [document for example in examples for side in example for document in side]
    encoded = renderer.encoder(documents, add_eos=not renderer.purpose.predicting)
    counts = np.fromiter((len(side) for example in examples for side in example), np.int64).reshape(-1, 2)
    arrays = {
        "tokens": np.concatenate([each.ids for each in encoded] or [np.empty(0)]),
        "targets": np.concatenate([each.targets for each in encoded] or [np.empty(0)]),
        "lengths": [len(each.ids) for each in encoded],
        "records": np.repeat(np.arange(len(examples)), counts.sum(1)),
        "is_prompted": [each.is_prompted for each in encoded],
        "is_rejected": np.repeat(np.tile([False, True], len(examples)), counts.flatten()),
    }
    texts = (each for each in documents if isinstance(each, Document))
    stops = dict.fromkeys(stop for each in texts for stop in each.stops or [renderer.encoder.eos])
    return Prepared(len(chunk), arrays, notes, list(stops), {name: name in renderer.used for name in renderer.seen})


def _example(record: dict[str, Any] | str, renderer: Renderer) -> Example | None:
    try:
        example = renderer(record)
        for document in (each for side in example or () for each in side if isinstance(each, Document)):
            document.text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
    except UnicodeEncodeError as error:
        raise DataError(f"holds {error.object[error.start]!a}, half of a character. Remove it.") from error
    if example is None and renderer.purpose.predicting:
        raise DataError("is empty, so there is nothing to predict from. Fill or remove it.")
    return example
