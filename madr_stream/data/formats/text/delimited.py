"""CSV and TSV: PyArrow parses each block of lines, and a block that fails is searched for the cause."""

from dataclasses import replace
from functools import partial

import numpy as np

from ....errors import DataError
from ....system.identity import WatchedFile
from ....system.resources import MB, Resources
from ...columns.partitions import is_exact_number, partition_texts, partition_values
from ...columns.positions import require_trailing_separator
from ...columns.roles import Roles, choose_roles, needs_raw_columns, require_numbers, with_labels
from ...encoding.decision import gap_rule
from ...raw.pieces import Piece
from ...raw.spellings import Spellings
from ...raw.store import Store
from ...raw.table import RawTable
from ...source import ReadOptions, Schema, Source, excerpt
from ...storage.spool import Spool
from ..stream import Pipe
from .cells import BadRow, is_text
from .faults import MayBeText
from .header import Header, read_header
from .lines import Lines
from .numbers import NumberParser
from .parser import BlockParser
from .thousands import grouping_fault

_COLUMN_BYTES = 14_000  # what Arrow sets up for each column of each block
_RAW_BLOCK = 4 * MB  # each block's words are stored, and each of its columns costs a few calls


def read_delimited(
    path: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    need_target: bool,
    store: Store,
) -> Source:
    """A text table, decoded into a spool or a raw table. Its empty rows are kept only for prediction."""
    # After freeing this much at once, glibc keeps the pages of Arrow's buffers from one block to the next.
    np.empty(resources.chunk_bytes // 2, np.uint8)
    if isinstance(path, Pipe):
        path.keep()
    read = partial(_read, path, options, model, resources, need_target, store)
    watched = None if isinstance(path, Pipe) else WatchedFile(path)
    try:
        source, features = read(None)
    except MayBeText:
        source, features = read(frozenset())

    def as_words(columns: frozenset[int]) -> dict[int, list[Piece]]:
        try:
            table, _ = read(columns)
        finally:
            if watched:
                watched.require_unchanged(by_name=True)
        assert isinstance(table, RawTable)
        return {j: pieces for j, pieces in zip(features, table.columns, strict=True) if j in columns}

    source.spellings = Spellings(as_words, features)
    return source


def _read(
    path: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    need_target: bool,
    store: Store,
    words: frozenset[int] | None,
) -> tuple[Source, list[int]]:
    """The table and its features' columns. Given the columns of `words`, it is raw, as `MayBeText` asks."""
    keeps_empty_rows = bool(model) and not need_target
    parser: BlockParser
    source: Source
    with Lines(path, resources, quoted=True) as lines:
        try:
            header = read_header(lines, options, model)
            if header is None:
                return Spool().finish(lines.name), []
            partitions = partition_values(path, header.names)
            texts = partition_texts(path, header.names).values()
            roles = _roles(lines.name, header, partitions, options, model, need_target)
            numeric = [not header.is_words(j) for j in range(len(header.names))]
            numeric += map(is_exact_number, texts)
            raw = words is not None
            if raw or needs_raw_columns(roles.schema, options) or not all(numeric[j] for j in roles.used):
                from ...raw.builder import TableBuilder
                from .raw import RawParser

                builder = TableBuilder(lines.name, [*header.names, *partitions], roles, options, store)
                features = [] if model else roles.features
                parser = RawParser(lines, header, builder, features, keeps_empty_rows, words or frozenset())
                _allow_for(lines, len(builder.wanted), _RAW_BLOCK)
                source, n_empty = parser.table(texts)
            else:
                missing, values = gap_rule(options, True, model), list(partitions.values())
                parser = NumberParser(header, roles, values, missing, bool(model), keeps_empty_rows)
                source, n_empty = _numbers(lines, parser, roles)
        except BadRow as bad:
            if isinstance(bad, MayBeText) and words is None:
                raise
            raise lines.error(*bad.args) from None
    if fault := grouping_fault(
        parser.forms, header.names, header.separator, bool(model and model.decimal_comma)
    ):
        raise DataError(f"{lines.name}: {fault}")
    source.has_empty_rows, source.n_skipped = (n_empty > 0, 0) if keeps_empty_rows else (False, n_empty)
    source.empty_rows = np.asarray(parser.kept_empty)
    source.layout = str(header)
    return source, roles.features


def _roles(
    name: str,
    header: Header,
    partitions: dict[str, float | str],
    options: ReadOptions,
    model: Schema | None,
    need_target: bool,
) -> Roles:
    width, names = len(header.names), [*header.names, *partitions]
    first_words = {j: next(filter(is_text, header.columns[j])) for j in range(width) if header.is_text(j)}
    text = {j: f"text such as {excerpt(word)}" for j, word in first_words.items()}
    text |= {j: "text" for j, value in enumerate(partitions.values(), width) if isinstance(value, str)}
    no_target = {*text, *filter(header.is_empty, range(width))}
    unused = header.row_labels + header.blank
    roles = choose_roles(name, names, options, model, unused, no_target, bool(header.line), len(partitions))
    if model and header.blank and not (header.line or options.features or options.drop or options.target):
        require_trailing_separator(name, width, roles.features, model)
    if model and not need_target:
        roles = roles._replace(targets=[], weights=None)
    require_numbers(name, names, roles, {j: text[j] for j in text if j not in roles.features}, model)
    if model:
        return roles
    comma = header.decimal_point == ","
    schema = replace(roles.schema, header=options.header, sep=header.separator, decimal_comma=comma)
    return roles._replace(schema=with_labels(name, schema, options))


def _numbers(lines: Lines, parser: NumberParser, roles: Roles) -> tuple[Source, int]:
    with Spool(_allow_for(lines, len(roles.used))) as spool:
        n_empty = parser.run(lines, spool.append)
        source = spool.finish(lines.name, roles.schema)
    source.has_gaps, source.lacks_targets = parser.has_gaps, parser.lacks_targets
    return source, n_empty


def _allow_for(lines: Lines, width: int, block: int = 0) -> int:
    return lines.allow_for(_COLUMN_BYTES * width, f"reading {width:,} columns of text", block)
