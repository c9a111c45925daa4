import { parseCompanion } from '../layout/names';
import { INDEX_SUFFIX } from '../protocol/collector/key-index';
import { NOTES_SUFFIX } from '../protocol/notes';
import { type Bytes, toName } from '../redis/bytes';
import { HeavyMap, Top } from './bounded';
import { Companions, type Located, NumberedGroup, stemOf } from './key-groups';
import { type KeyRow, type Limits, limitsPassed } from './scan-report';
import { Templates } from './templates';

export const MAX_FINDINGS = 10_000;
const MAX_GROUPS = 50_000;
/**
 * The rankings keep this many more keys than are shown. Keys that turn out to belong to a family are removed from them
 * after the scan, and others must take their places.
 */
const SPARE_RANKS = 1000;

/** The suffix of a shard's key: its generation, its number, and a role unless it is the data. */
const SHARD_SUFFIX = /^(\w+):\d+(?::(\w+))?$/;
/** Besides shards, these kinds of companion are always added to the group of their user key, whatever their size. */
const KINDS_IN_ROW = ['manifest', 'cut', 'chunk', 'chunks', 'counter'];

export function plainRow(key: Located, limits: Limits, database: number): KeyRow {
  const { name, type, elements, bytes, node } = key;
  return {
    database,
    key: toName(name),
    type,
    layout: 'plain',
    node,
    elements,
    bytes,
    over: limitsPassed(type, key, limits),
  };
}

/** Classifies and counts the keys of a scan as they arrive, keeping only what the report needs. */
export class Census {
  keys = 0;
  memory = 0;
  readonly templates = new Templates();
  /** The keys that are over a limit. */
  readonly findings = new Top<Located>(MAX_FINDINGS, ({ bytes, elements }) => bytes ?? elements ?? 0);
  /** The strings that are big enough to mention, but not over the limit. */
  readonly notices: Top<Located>;
  readonly byBytes: Top<Located>;
  readonly byElements: Top<Located>;
  /** The groups of keys whose names end in a number, by the part before the number. */
  readonly numbered = new HeavyMap<Bytes, NumberedGroup>(
    MAX_GROUPS,
    (group) => group.elements + group.memory,
  );
  /** The keys that keyshard keeps beside each user key, by the name of that user key. */
  readonly companions = new HeavyMap<Bytes, Companions>(MAX_GROUPS, ({ weight }) => weight);

  constructor(
    private readonly limits: Limits,
    top: number,
    readonly isIgnored: (key: Bytes) => boolean,
  ) {
    this.notices = new Top(top, ({ bytes }) => bytes ?? 0);
    this.byBytes = new Top(top + SPARE_RANKS, ({ bytes }) => bytes ?? 0);
    this.byElements = new Top(top + SPARE_RANKS, ({ elements }) => elements ?? 0);
  }

  add(key: Located): void {
    this.keys++;
    this.memory += key.memory;
    // The cheap test spares most keys the parsing.
    const companion = key.name.includes(':ks') ? parseCompanion(key.name) : undefined;
    if (companion) this.addCompanion(key, companion.key, companion.suffix);
    else this.addUserKey(key);
  }

  private isOver(key: Located): boolean {
    return limitsPassed(key.type, key, this.limits).length > 0;
  }

  private addUserKey(key: Located): void {
    const isString = key.type === 'string';
    this.templates.add(key.name, 1, key.memory, { isString });
    if (this.isIgnored(key.name)) return;

    const isOver = this.isOver(key);
    if (isOver) this.findings.add(key);
    else if (isString && key.bytes! > this.limits.noticeStringBytes) this.notices.add(key);
    if (key.bytes !== null) this.byBytes.add(key);
    if (key.elements !== null) this.byElements.add(key);

    const stem = stemOf(key);
    if (stem === undefined) return;
    const number = Number(key.name.slice(stem.length));
    const group = this.numbered.obtain(stem, () => new NumberedGroup());
    group.addNumbered(key, number);
    if (isOver) group.findings.push(number);
  }

  /**
   * Counts a companion: a key that keyshard keeps beside the user's key `owner`. Its memory counts towards the owner's
   * template.
   */
  private addCompanion(key: Located, owner: Bytes, suffix: string): void {
    // The collector's index and the notes of calls each serve many keys. Their `owner` is only the start of a name, so
    // they count towards no template.
    const isOfManyKeys = suffix.startsWith(INDEX_SUFFIX) || suffix === NOTES_SUFFIX;
    if (!isOfManyKeys) this.templates.add(owner, 0, key.memory);
    if (this.isIgnored(owner)) return;
    // A list of the collector's index is no problem however long it is: no command reads or frees it whole.
    if (suffix.startsWith(INDEX_SUFFIX)) return;

    const isOver = this.isOver(key);
    const [, generation, role = 'data'] = SHARD_SUFFIX.exec(suffix) ?? [];
    const kind = suffix.split('.')[0]!;
    const hasElements = key.type !== 'string' && role !== 'gate';
    // There may be millions of split objects, so one gets a row only if a part of it is big.
    const isBigPart = kind === 'part' && isOver;
    const isInRow = generation ? hasElements : KINDS_IN_ROW.includes(kind) || isBigPart;
    if (!isInRow) {
      if (isOver) this.findings.add(key);
      return;
    }

    const companions = this.companions.obtain(owner, () => new Companions());
    companions.weight += isOver ? Infinity : key.memory + (key.elements ?? 0);
    if (generation) companions.addShard(generation, role, key);
    else companions.addOther(kind, key);
  }
}
