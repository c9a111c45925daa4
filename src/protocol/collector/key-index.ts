import { LRUCache } from 'lru-cache';
import { KeyshardError } from '../../errors';
import { KeyNames } from '../../layout/names';
import { shardOf, shardSlot } from '../../layout/routing';
import { memoized } from '../../memoized';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { isReplyError } from '../../redis/failures';
import { serverTime } from '../../redis/nodes';
import { quoted } from '../../redis/quoting';
import { defineScript } from '../../redis/script';
import { hashTag, slotOf } from '../../redis/slots';
import {
  type Appointment,
  appointmentIn,
  indexEntriesIn,
  type IndexEntry,
  fractionOf,
  memberOf,
  scoreOf,
  type Subject,
} from './entries';

/**
 * How many sorted sets, or *lists*, an index has. Each has its own slot unless the index's name has a hash tag, so that
 * the index is no big or hot key itself. It is part of the stored format.
 */
export const LISTS = 8;
export const INDEX_SUFFIX = 'index.';

/** How long a claimed entry is hidden from other collectors. */
const CLAIM_MS = 10_000;
/** How long a client avoids an index after the ACL has denied it. */
const DENIAL_MS = 600_000;
/** How many of a name's first words are tried as the name of its index. */
const MOST_STARTS = 8;
const MOST_INDEXES = 1000;
/** A sample is of keys that are taken to exist, so this many entries are drawn for each that is wanted. */
const DRAWN_FOR_A_SAMPLE = 8;

/** Where a word of a name ends: after a character that is no letter or digit, or before a number. */
const END_OF_WORD = /(?<=[^A-Za-z0-9])|(?<=[A-Za-z])(?=[0-9])/g;

/**
 * Adds or moves an entry. Unless ARGV[3] says to replace the entry, there are three exceptions:
 * - A key that is gone gets no entry if it has none.
 * - An entry for a deadline gives way only to a nearer deadline, since the caller may not know of the listed one yet.
 * - A routine look is not put off by another.
 * KEYS: 1 the list.
 * ARGV: 1 the member, 2 its score, 3 '1' to replace whatever is there.
 * Reply: the list's first member and score.
 */
const put = defineScript(
  'frees',
  `local ROUTINE, DEADLINE, GONE = ${fractionOf('routine')}, ${fractionOf('deadline')}, ${fractionOf('gone')}
local old = tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or '')
local new = tonumber(ARGV[2])
local function isNews()
  if not old then return new % 1 ~= GONE end
  if old % 1 == DEADLINE then return new % 1 == DEADLINE and new < old end
  return old % 1 ~= ROUTINE or new % 1 ~= ROUTINE
end
if ARGV[3] == '1' or isNews() then redis.call('ZADD', KEYS[1], ARGV[2], ARGV[1]) end
return redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')`,
);

/**
 * Takes entries that are due, by putting them off. If the caller dies they fall due again.
 * KEYS: 1 the list.
 * ARGV: 1 the time now, 2 until when they are put off, 3 how many to take.
 * Reply: the members with their new scores, then the list's first member and score.
 */
const claim = defineScript(
  'frees',
  `local due = redis.call('ZRANGE', KEYS[1], 0, ARGV[1], 'BYSCORE', 'LIMIT', 0, ARGV[3], 'WITHSCORES')
for i = 1, #due, 2 do
  local reason = due[i + 1] % 1
  if reason == ${fractionOf('deadline')} then reason = ${fractionOf('overdue')} end
  due[i + 1] = string.format('%.3f', ARGV[2] + reason)
  redis.call('ZADD', KEYS[1], due[i + 1], due[i])
end
return { due, redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES') }`,
);

/**
 * Moves or removes an entry, unless someone has put it there again since it was read.
 * KEYS: 1 the list.
 * ARGV: 1 the member, 2 its score as read, 3 its next score, or '' to remove it.
 * Reply: nil.
 */
const moveOn = defineScript(
  'frees',
  `if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or 0) ~= tonumber(ARGV[2]) then return end
if ARGV[3] == '' then redis.call('ZREM', KEYS[1], ARGV[1]) else redis.call('ZADD', KEYS[1], ARGV[3], ARGV[1]) end`,
);

/** The lists of the index that is named after `start`. With a hash tag they stay in its slot, as an ACL may require. */
const listsOf = memoized((start: Bytes): Bytes[] => {
  const names = new KeyNames(start);
  const isTagged = hashTag(start) !== undefined;
  return Array.from({ length: LISTS }, (_, list) =>
    names.companion(INDEX_SUFFIX + list, isTagged ? names.slot : shardSlot(names.slot, LISTS, list)),
  );
});

function wordEndsIn(name: Bytes): number[] {
  return Array.from(name.matchAll(END_OF_WORD), ({ index }) => index);
}

/** Every start of `name` that some client may have named its index after. That client's `keyPrefix` may be several words. */
export function possibleStartsOf(name: Bytes): Bytes[] {
  const ends = new Set([0, ...wordEndsIn(name).slice(0, 2 * MOST_STARTS), name.length]);
  return Array.from(ends, (end) => name.slice(0, end) as Bytes);
}

/** The Redis user has no right to any index for some name. */
export class NoIndex extends KeyshardError {}

function isDeniedKey(error: unknown): boolean {
  return isReplyError(error, 'NOPERM') && /\bkeys?\b/.test(error.message);
}

/** What a client has learnt about the indexes. Its two connections share it. */
interface Knowledge {
  readonly firstDue: Map<Bytes, number>;
  /** Starts of names to whose index the Redis user has no right. */
  readonly denied: LRUCache<Bytes, true>;
  /** For each index that the client uses, by its start: a name that leads to it. */
  readonly inUse: Map<Bytes, Bytes>;
  clockOffsetMs: number;
}

function knowingNothing(): Knowledge {
  const denied = new LRUCache<Bytes, true>({ maxSize: 1000, sizeCalculation: () => 1, ttl: DENIAL_MS });
  return { firstDue: new Map(), denied, inUse: new Map(), clockOffsetMs: 0 };
}

/**
 * The indexes that one client reads and writes. An index is named after the shortest start of a key's name that the
 * Redis user has rights to. So most users have one for all keys, and a user who is limited to `cart:*` has one for those.
 */
export class KeyIndex {
  constructor(
    private readonly connection: Connection,
    private known = knowingNothing(),
  ) {}

  /** When the first entry of each list was due, as last seen. A list that was empty is left out. */
  get firstDue(): ReadonlyMap<Bytes, number> {
    return this.known.firstDue;
  }

  get listsInUse(): Bytes[] {
    return [...this.known.inUse.keys()].flatMap(listsOf);
  }

  /** For a second connection of the same client: what either learns, both know. */
  joinKnowledgeOf(other: KeyIndex): void {
    this.known = other.known;
  }

  /** The server's time: the local clock, corrected by the difference that the last `readClock` found. */
  get now(): number {
    return Date.now() + this.known.clockOffsetMs;
  }

  async readClock(): Promise<void> {
    this.known.clockOffsetMs = (await serverTime(this.connection, 0)) - Date.now();
  }

  /** The start of `name` that its index is named after. Undefined if the user may use no index for it. */
  startFor(name: Bytes): Bytes | undefined {
    const { prefix } = this.connection;
    const shortest = name.startsWith(prefix) ? prefix : ('' as Bytes);
    if (!this.known.denied.has(shortest)) return shortest;
    const ends = wordEndsIn(name).filter((end) => end > shortest.length);
    const starts = [...ends.slice(0, MOST_STARTS), name.length].map((end) => name.slice(0, end) as Bytes);
    return starts.find((start) => !this.known.denied.has(start));
  }

  /** Adds the index for `name` to those that `readNthList` goes through. */
  remember(name: Bytes): void {
    const start = this.startFor(name);
    if (start !== undefined && this.known.inUse.size < MOST_INDEXES) this.known.inUse.set(start, name);
  }

  /**
   * Runs `work` on the lists of the index for `name`. If the ACL denies them, it tries the index of the next longer
   * start.
   */
  onLists<Result>(name: Bytes, work: (lists: Bytes[]) => Promise<Result>): Promise<Result> {
    return this.onStart(name, (start) => work(listsOf(start)));
  }

  /** As `onLists`, for work on another key that is named after the same start. */
  async onStart<Result>(name: Bytes, work: (start: Bytes) => Promise<Result>): Promise<Result> {
    for (let start = this.startFor(name); start !== undefined; start = this.startFor(name)) {
      try {
        return await work(start);
      } catch (error) {
        if (!isDeniedKey(error)) throw error;
        this.known.denied.set(start, true);
        for (const list of listsOf(start)) this.known.firstDue.delete(list);
        if (this.known.inUse.delete(start)) this.remember(name);
      }
    }
    throw new NoIndex(
      'REDIS_ERROR',
      `NOPERM This Redis user may not write an index for ${quoted(name)}. Grant it by ACL: see docs/runbook.md.`,
    );
  }

  /** Adds or moves an entry, and resolves to its list. With `replaces`, it overrides whatever entry is there. */
  put(subject: Subject, appointment: Appointment, replaces = false): Promise<Bytes> {
    return this.onListOf(subject.key, async (list) => {
      const args = [memberOf(subject), scoreOf(appointment), Number(replaces)];
      this.noteFirst(list, await this.connection.run(put, slotOf(list), [list], args));
      this.remember(subject.key);
      return list;
    });
  }

  find(subject: Subject): Promise<Appointment | undefined> {
    return this.onListOf(subject.key, async (list) => {
      const score = await this.connection.call<Bytes | number | null>('ZSCORE', list, memberOf(subject));
      return score === null ? undefined : appointmentIn(Number(score));
    });
  }

  async remove(subject: Subject): Promise<void> {
    await this.onListOf(subject.key, (list) => this.connection.call('ZREM', list, memberOf(subject)));
  }

  /** Learns when the first entry of one list is due. Successive values of `n` go through all the lists in use. */
  async readNthList(n: number): Promise<void> {
    const names = [...this.known.inUse.values()];
    if (names.length === 0) return;
    await this.onLists(names[n % names.length]!, async (lists) => {
      const list = lists[Math.floor(n / names.length) % LISTS]!;
      this.noteFirst(list, await this.connection.call('ZRANGE', list, 0, 0, 'WITHSCORES'));
    });
  }

  /** Up to `count` random entries of keys that are taken to exist. */
  async sample(list: Bytes, count: number): Promise<IndexEntry[]> {
    const drawn = await this.connection.call<unknown[]>(
      'ZRANDMEMBER',
      list,
      -count * DRAWN_FOR_A_SAMPLE,
      'WITHSCORES',
    );
    const living = indexEntriesIn(list, drawn).filter(
      ({ reason }) => reason === 'routine' || reason === 'deadline',
    );
    const distinct = new Map(living.map((entry) => [memberOf(entry), entry]));
    return [...distinct.values()].slice(0, count);
  }

  /** Takes up to `count` entries that are due, and hides them from other collectors for a while. */
  async claim(list: Bytes, count: number, now = this.now): Promise<IndexEntry[]> {
    const [due, first] = await this.connection.run<[Bytes[], Bytes[]]>(
      claim,
      slotOf(list),
      [list],
      [now, now + CLAIM_MS, count],
    );
    this.noteFirst(list, first);
    return indexEntriesIn(list, due);
  }

  /** Moves an entry on after a look, unless it has been listed again meanwhile. With no `next`, the entry goes. */
  async moveOn(entry: IndexEntry, next: Appointment | undefined): Promise<void> {
    const { list } = entry;
    const args: Arg[] = [memberOf(entry), scoreOf(entry), next ? scoreOf(next) : ''];
    await this.connection.run(moveOn, slotOf(list), [list], args);
    if (next && next.at < (this.firstDue.get(list) ?? Infinity)) this.known.firstDue.set(list, next.at);
  }

  private onListOf<Result>(key: Bytes, work: (list: Bytes) => Promise<Result>): Promise<Result> {
    return this.onLists(key, (lists) => work(lists[shardOf(key, LISTS)]!));
  }

  private noteFirst(list: Bytes, reply: unknown[]): void {
    const [first] = indexEntriesIn(list, reply);
    if (first) this.known.firstDue.set(list, first.at);
    else this.known.firstDue.delete(list);
  }
}

export const indexOf = perDatabase((connection) => new KeyIndex(connection));
