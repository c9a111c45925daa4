import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Measured } from './measure';

const MIN_FAMILY_KEYS = 4;
/** An empty shard has no key, so a family may have gaps. */
const MIN_FAMILY_DENSITY = 0.9;
/**
 * The least mean size of a family's keys, since nobody shards a small collection. The bar is lower when the shard count
 * is a power of two, which is itself a sign of sharding.
 */
const MIN_MEAN_ELEMENTS = 50;
const MIN_MEAN_ELEMENTS_IN_POWER_OF_TWO = 10;
/**
 * The most that a family's fullest key may exceed the mean by. A hash function fills shards evenly, while keys that are
 * numbered by user id vary widely.
 */
const MAX_FULLEST_OVER_MEAN = 1.5;

const NUMBERED = /^(.*:)(0|[1-9]\d{0,4})$/s;
const SHARDABLE = ['hash', 'set', 'zset'];

export interface Located extends Measured {
  readonly node: string;
}

/** The totals of several keys that make one row of a report. */
export class Group {
  /** 'mixed' if they differ. */
  type = '';
  /** Null if they are on several nodes. */
  node: string | null = null;
  keys = 0;
  elements = 0;
  memory = 0;
  mostElements = 0;
  mostBytes = 0;
  /** The name of one of them. */
  example = NO_BYTES;

  add({ name, type, elements, bytes, memory, node }: Located): void {
    const isFirst = this.keys === 0;
    this.keys++;
    this.example = name;
    this.node = isFirst || this.node === node ? node : null;
    this.type = isFirst || this.type === type ? type : 'mixed';
    this.elements += elements ?? 0;
    this.memory += memory;
    this.mostElements = Math.max(this.mostElements, elements ?? 0);
    this.mostBytes = Math.max(this.mostBytes, bytes ?? 0);
  }
}

/** The part of a name such as `cart:17` that comes before the number. Undefined if the key cannot be in a family. */
export function stemOf({ name, type }: Measured): Bytes | undefined {
  return SHARDABLE.includes(type) ? (NUMBERED.exec(name)?.[1] as Bytes | undefined) : undefined;
}

/** Keys whose names differ only in a final number. They are a *family* if they look like one key sharded by hand. */
export class NumberedGroup extends Group {
  private lowest = Infinity;
  private highest = 0;
  /** The numbers of its keys that are over a limit. */
  readonly findings: number[] = [];

  get shards(): number {
    return this.highest + 1;
  }

  get isFamily(): boolean {
    return (
      this.type !== 'mixed' && this.isNumberedLikeShards && this.isFilledLikeShards && !this.hasFewFindings
    );
  }

  /** Whether the group's keys that are over a limit are reported as one row, and not each by its own name. */
  get isOneFinding(): boolean {
    return this.isFamily && this.findings.length > 0;
  }

  addNumbered(key: Located, number: number): void {
    this.add(key);
    this.lowest = Math.min(this.lowest, number);
    this.highest = Math.max(this.highest, number);
  }

  private get isNumberedLikeShards(): boolean {
    return this.keys >= MIN_FAMILY_KEYS && this.lowest === 0 && this.keys >= this.shards * MIN_FAMILY_DENSITY;
  }

  private get isFilledLikeShards(): boolean {
    const isPowerOfTwo = Number.isInteger(Math.log2(this.shards));
    const minMean = isPowerOfTwo ? MIN_MEAN_ELEMENTS_IN_POWER_OF_TWO : MIN_MEAN_ELEMENTS;
    const isEven = this.mostElements * this.keys <= this.elements * MAX_FULLEST_OVER_MEAN;
    return this.elements >= this.keys * minMean && isEven;
  }

  /**
   * Whether some keys are over a limit, but only a few. The group is then not taken for a family, so that those keys
   * are reported by their own names.
   */
  private get hasFewFindings(): boolean {
    return this.findings.length > 0 && this.findings.length < Math.max(MIN_FAMILY_KEYS, this.keys / 2);
  }
}

function addTo(groups: Map<string, Group>, name: string, key: Located): void {
  const group = groups.get(name) ?? new Group();
  groups.set(name, group);
  group.add(key);
}

/** The keys that keyshard keeps beside one key of the user's. */
export class Companions {
  /**
   * How much these keys matter to the report. When a scan meets too many user keys with companions, it drops those of
   * the lowest weight.
   */
  weight = 0;
  /** The shards' keys, by the id of their generation and then by their role, such as 'data' or 'frozen'. */
  readonly byGeneration = new Map<string, Map<string, Group>>();
  /** The other keys, by the start of their suffix, such as 'manifest' or 'chunk'. */
  readonly byKind = new Map<string, Group>();

  addShard(generation: string, role: string, key: Located): void {
    const byRole = this.byGeneration.get(generation) ?? new Map<string, Group>();
    this.byGeneration.set(generation, byRole);
    addTo(byRole, role, key);
  }

  addOther(kind: string, key: Located): void {
    addTo(this.byKind, kind, key);
  }

  shardsOf(generation: string, roles: string[]): Group[] {
    return roles.flatMap((role) => this.byGeneration.get(generation)?.get(role) ?? []);
  }
}
