import { INDEX_SUFFIX } from '../protocol/collector/key-index';
import { parseCompanion } from '../layout/names';
import { type Bytes, NO_BYTES, toName } from '../redis/bytes';
import { HeavyMap, Top } from './bounded';
import type { Measured } from './measure';
import { type KeyRow, type Limits, limitsPassed } from './scan-report';
import { Templates } from './templates';

export const MAX_FINDINGS = 10_000;
const MAX_GROUPS = 50_000;
const MIN_FAMILY = 4;
/** An empty shard has no key, so a family may have gaps. */
const MIN_FAMILY_DENSITY = 0.9;
/** A hash function fills shards evenly, and nobody shards what is small. Users' own keys are not like that. */
const FAMILY_SHARD = { leastElements: 50, inPowerOfTwo: 10, mostOverMean: 1.5 };

export interface Located extends Measured {
  readonly node: string;
}

/** Several keys that make one row. */
export class Group {
  type = '';
  keys = 0;
  elements = 0;
  memory = 0;
  mostElements = 0;
  mostBytes = 0;
  node: string | null = null;
  example = NO_BYTES;

  add({ name, type, elements, bytes, memory, node }: Located): void {
    this.example = name;
    this.node = this.keys++ === 0 || this.node === node ? node : null;
    this.type = this.keys === 1 || this.type === type ? type : 'mixed';
    this.elements += elements ?? 0;
    this.memory += memory;
    this.mostElements = Math.max(this.mostElements, elements ?? 0);
    this.mostBytes = Math.max(this.mostBytes, bytes ?? 0);
  }
}

class Numbered extends Group {
  lowest = Infinity;
  highest = 0;
  /** The numbers of its keys that are over a limit. */
  readonly findings: number[] = [];

  get isOneFinding(): boolean {
    return this.isFamily && this.findings.length > 0;
  }

  /** A few big keys among many are findings by their own names, and no family. */
  get isFamily(): boolean {
    const shards = this.highest + 1;
    return (
      this.type !== 'mixed' &&
      this.keys >= MIN_FAMILY &&
      this.lowest === 0 &&
      this.keys >= shards * MIN_FAMILY_DENSITY &&
      this.elements >=
        this.keys *
          (Number.isInteger(Math.log2(shards)) ? FAMILY_SHARD.inPowerOfTwo : FAMILY_SHARD.leastElements) &&
      this.mostElements * this.keys <= this.elements * FAMILY_SHARD.mostOverMean &&
      (this.findings.length === 0 || this.findings.length >= Math.max(MIN_FAMILY, this.keys / 2))
    );
  }
}

const SHARD_SUFFIX = /^(\w+):\d+(?::(\w+))?$/;
const NUMBERED = /^(.*:)(0|[1-9]\d{0,4})$/s;
const SHARDABLE = ['hash', 'set', 'zset'];

export function stemOf({ name, type }: Measured): Bytes | undefined {
  return SHARDABLE.includes(type) ? (NUMBERED.exec(name)?.[1] as Bytes | undefined) : undefined;
}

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

/** Sorts the keys of a scan as they come, keeping only what the report needs. */
export class Census {
  keys = 0;
  memory = 0;
  readonly templates = new Templates();
  readonly findings = new Top<Located>(MAX_FINDINGS, ({ bytes, elements }) => bytes ?? elements ?? 0);
  readonly notices: Top<Located>;
  readonly byBytes: Top<Located>;
  readonly byElements: Top<Located>;
  readonly numbered = new HeavyMap<Bytes, Numbered>(MAX_GROUPS, (group) => group.elements + group.memory);
  /** By user key, then by what the keys are: a generation and a role, or the start of their suffix. */
  readonly owned = new HeavyMap<Bytes, { weight: number; groups: Map<string, Group> }>(
    MAX_GROUPS,
    ({ weight }) => weight,
  );

  constructor(
    private readonly limits: Limits,
    top: number,
    readonly isIgnored: (key: Bytes) => boolean,
  ) {
    // With room to spare: members of a family leave these lists at the end.
    const size = top + 1000;
    this.notices = new Top(top, ({ bytes }) => bytes ?? 0);
    this.byBytes = new Top(size, ({ bytes }) => bytes ?? 0);
    this.byElements = new Top(size, ({ elements }) => elements ?? 0);
  }

  add(key: Located): void {
    const companion = key.name.includes(':ks') ? parseCompanion(key.name) : undefined;
    this.keys++;
    this.memory += key.memory;
    this.templates.add(
      companion?.key ?? key.name,
      companion ? 0 : 1,
      key.memory,
      !companion && key.type === 'string',
    );
    if (this.isIgnored(companion?.key ?? key.name)) return;
    if (companion) return this.addCompanion(key, companion.key, companion.suffix);

    const isOver = limitsPassed(key.type, key, this.limits).length > 0;
    if (isOver) this.findings.add(key);
    else if (key.type === 'string' && key.bytes! > this.limits.noticeStringBytes) this.notices.add(key);
    if (key.bytes !== null) this.byBytes.add(key);
    if (key.elements !== null) this.byElements.add(key);

    const stem = stemOf(key);
    if (stem === undefined) return;
    const [group, number] = [
      this.numbered.obtain(stem, () => new Numbered()),
      Number(key.name.slice(stem.length)),
    ];
    group.add(key);
    [group.lowest, group.highest] = [Math.min(group.lowest, number), Math.max(group.highest, number)];
    if (isOver) group.findings.push(number);
  }

  private addCompanion(key: Located, owner: Bytes, suffix: string): void {
    const [, generation, role = 'data'] = SHARD_SUFFIX.exec(suffix) ?? [];
    const kind = generation ? `${generation} ${role}` : suffix.split('.')[0]!;
    // No command reads or frees a list of the index whole, and it cannot be split.
    if (suffix.startsWith(INDEX_SUFFIX)) return;
    const isOver = limitsPassed(key.type, key, this.limits).length > 0;
    // There may be millions of split objects, so one gets a row only if a part of it is big.
    const matters = generation
      ? key.type !== 'string' && role !== 'gate'
      : ['manifest', 'cut', 'chunk', 'chunks', 'counter'].includes(kind) || (kind === 'part' && isOver);
    if (!matters) return void (isOver && this.findings.add(key));
    const record = this.owned.obtain(owner, () => ({ weight: 0, groups: new Map<string, Group>() }));
    record.weight = isOver ? Infinity : record.weight + key.memory + (key.elements ?? 0);
    record.groups
      .set(kind, record.groups.get(kind) ?? new Group())
      .get(kind)!
      .add(key);
  }
}
