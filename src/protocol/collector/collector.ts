import { LRUCache } from 'lru-cache';
import { messageOf } from '../../errors';
import { mayEvictKeysWithTtl } from '../../layout/eviction';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure, isReplyError, isTransient } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { neutralize } from '../../redis/quoting';
import { atMost } from '../../waiting';
import { type Appointment, type Entry, memberOf, nextLook, type Subject } from './entries';
import { indexOf, type KeyIndex, NoIndex } from './key-index';
import { isSuspect, LINGER_MS, lookAtDue, Looks } from './looks';
import { SideConnection } from './side-connection';

export const ROUND_MS = 1000;
const LISTS_READ_IN_A_ROUND = 2;
const SAMPLES_IN_A_ROUND = 2;
const SAMPLES_FOR_A_NEW_KEY = 4;
const DUE_FOR_A_NEW_KEY = 2;
const CLOCK_EVERY_MS = 60_000;
/** A user who may only read, or a replica, is not asked to write again for this long. */
const PAUSE_MS = 5000;
/** Work that takes longer than this, as on a dead node, no longer keeps other work from starting. */
const STUCK_MS = 5000;
/** A key in use is listed again this often, which shows that it is in use, and mends an index that was evicted. */
const RELIST_MS = 3_600_000;
/** The index may be on another node than the key, and a call must not fail with that node. */
const LISTING_WAIT_MS = 250;
const COLLECTING_WAIT_MS = 20;
const MOST_REMEMBERED = 10_000;

/** What a client last knew of a key that it has listed. */
interface Sighting {
  /** Differs when the key has been made anew. */
  readonly life: string;
  readonly deadline: number | null;
}

/** Inside a script, a missing right is an ordinary error. */
function isDenial(error: unknown): boolean {
  if (error instanceof NoIndex || isReplyError(error, 'NOPERM', 'NOAUTH')) return true;
  return isReplyError(error) && /ACL failure|can't (run|access)/.test(error.message);
}

/**
 * One client's share in freeing what ended keys have left. It has no timer: calls drive it. Its reads leave in the
 * tick of a call, on the client's own connection, and all that follows from them goes on a second one.
 */
export class Collector {
  private readonly index: KeyIndex;
  private readonly side: SideConnection;
  /** A name for each index that this client uses. */
  private readonly names = new Map<Bytes, Bytes>();
  private readonly sightings = new LRUCache<Bytes, Sighting>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
    ttl: RELIST_MS,
  });
  /** Entries that could not be written, by their member. Each round tries them again. */
  private readonly unlisted = new Map<Bytes, () => Promise<unknown>>();
  private samples: Entry[] = [];
  private listsRead = Math.floor(Math.random() * 1000);
  private nextRoundAt = performance.now() + ROUND_MS;
  private clockReadAt = -Infinity;
  private workingSince = -Infinity;
  private pausedUntil = 0;
  /** A look sees to its own entry, so it lists nothing and starts no collecting of its own. */
  private isOfSideConnection = false;
  private hasMoreWork = false;
  private hasWarned = false;

  constructor(private readonly connection: Connection) {
    this.index = indexOf(connection);
    this.side = new SideConnection(connection, connection.database);
  }

  get now(): number {
    return this.index.now;
  }

  /** For every call. `names` are keys, or starts of keys, whose indexes this client should collect. */
  noteCall(names: Bytes | readonly Bytes[]): void {
    if (performance.now() < this.nextRoundAt) return;
    this.nextRoundAt = performance.now() + ROUND_MS;
    // Behind the call itself, and before its caller can have had a reply.
    process.nextTick(() => this.round([names].flat()));
  }

  round(names: readonly Bytes[]): void {
    if (this.connection.client.status !== 'ready' || performance.now() < this.pausedUntil) return;
    for (const name of names) this.remember(name);
    for (const list of [...this.unlisted.values()]) void list();
    this.readIndex().then(
      (suspects) => this.work(suspects),
      (error: unknown) => this.noteFailure(error),
    );
  }

  /**
   * Lists a key that is about to be made, and collects at least as much as that adds. It resolves when the entry is
   * written, and `collecting` a moment later at most.
   */
  listNew(subject: Subject, deadline: number | null): { listing: Promise<void>; collecting: Promise<void> } {
    const listed = this.list(subject, nextLook(deadline, this.now), true);
    const collecting = listed.then((list) => list && this.makeRoom(list));
    return { listing: atMost(LISTING_WAIT_MS, listed), collecting: atMost(COLLECTING_WAIT_MS, collecting) };
  }

  /** For a key that exists. It writes only if the entry may be missing, or may have to come nearer. */
  noteAlive(subject: Subject, sighting: Sighting): Promise<void> | undefined {
    if (performance.now() < this.pausedUntil) return undefined;
    const member = memberOf(subject);
    const before = this.sightings.get(member);
    const { life, deadline } = sighting;
    const isKnown = before?.life === life;
    const hasLostTtl = isKnown && deadline === null && before.deadline !== null;
    const isListed = isKnown && !hasLostTtl && (deadline ?? Infinity) >= (before.deadline ?? Infinity);
    this.sightings.set(member, sighting, { noUpdateTTL: isListed });
    return isListed ? undefined : this.listAt(subject, nextLook(deadline, this.now), hasLostTtl);
  }

  /** For a key of which nothing is left, so that its entry goes soon. */
  noteGone(subject: Subject): Promise<void> {
    this.sightings.delete(memberOf(subject));
    return this.listAt(subject, { at: this.now + LINGER_MS, reason: 'gone' });
  }

  hasListed(subject: Subject): boolean {
    return this.sightings.has(memberOf(subject));
  }

  listAt(subject: Subject, appointment: Appointment, replaces = false): Promise<void> {
    return atMost(LISTING_WAIT_MS, this.list(subject, appointment, replaces));
  }

  /** For work that should not wait for the next call. */
  collectSoon(subject: Subject): void {
    void this.list(subject, { at: 0, reason: 'overdue' }, true).then((list) => list && this.work([]));
  }

  close(): void {
    this.side.close();
  }

  /** It never rejects. Resolves to the list, if the entry was written. */
  private async list(
    subject: Subject,
    appointment: Appointment,
    replaces: boolean,
  ): Promise<Bytes | undefined> {
    if (this.isOfSideConnection) return undefined;
    const member = memberOf(subject);
    this.unlisted.delete(member);
    try {
      const list = await this.index.put(subject, appointment, replaces);
      this.remember(subject.key);
      return list;
    } catch (error) {
      if (isTransient(error) && this.unlisted.size < MOST_REMEMBERED)
        this.unlisted.set(member, () => this.list(subject, appointment, replaces));
      this.noteFailure(error);
      // Whoever writes a key that it cannot list leaves garbage, where a reader does no harm.
      if (replaces && isDenial(error)) this.warn(error);
      return undefined;
    }
  }

  private remember(name: Bytes): void {
    const start = this.index.startFor(name);
    if (start !== undefined && this.names.size < MOST_REMEMBERED) this.names.set(start, name);
  }

  /** Learns what is due in a few lists, and draws entries for the next round. Resolves to the last round's suspects. */
  private async readIndex(): Promise<Entry[]> {
    const { connection, index } = this;
    const reads: Promise<unknown>[] = [];
    if (performance.now() - this.clockReadAt > CLOCK_EVERY_MS) {
      this.clockReadAt = performance.now();
      reads.push(index.readClock());
    }
    const samples = this.samples.splice(0);
    // The index may list keys that this user has no right to.
    const verdicts = Promise.all(samples.map((entry) => isSuspect(connection, entry).catch(() => false)));
    for (let read = 0; read < LISTS_READ_IN_A_ROUND && this.names.size > 0; read++)
      reads.push(this.readNextList());
    const filled = [...index.firstDue.keys()];
    const drawnFrom = filled[Math.floor(Math.random() * filled.length)];
    if (drawnFrom)
      reads.push(index.sample(drawnFrom, SAMPLES_IN_A_ROUND).then((drawn) => (this.samples = drawn)));
    await Promise.all(reads);
    const areSuspects = await verdicts;
    return samples.filter((_, at) => areSuspects[at]);
  }

  private async readNextList(): Promise<void> {
    const turn = this.listsRead++;
    const { size } = this.names;
    const [start, name] = [...this.names][turn % size]!;
    await this.index.onLists(name, (lists) =>
      this.index.readFirst(lists[Math.floor(turn / size) % lists.length]!),
    );
    if (this.index.startFor(name) === start) return;
    this.names.delete(start);
    this.remember(name);
  }

  private dueLists(): Bytes[] {
    const { now } = this;
    return [...this.index.firstDue].filter(([, at]) => at <= now).map(([list]) => list);
  }

  /** Frees what is due, for about as long as a round lasts. */
  private async work(suspects: Entry[]): Promise<void> {
    const startedAt = performance.now();
    const lists = this.dueLists();
    if (lists.length === 0 && suspects.length === 0) return;
    this.hasMoreWork = startedAt - this.workingSince < STUCK_MS;
    if (this.hasMoreWork) return;
    this.workingSince = startedAt;
    const hasTime = (): boolean => performance.now() - startedAt < ROUND_MS;
    await this.onSide(async (side) => {
      await lookAtDue(side, lists, () => this.now, hasTime);
      await new Looks(side, this.now).at(suspects);
      // Keys are evicted in crowds.
      for (const { list } of suspects) await this.lookAtSamples(side, list, hasTime);
    });
    this.workingSince = -Infinity;
    if (this.hasMoreWork) await this.work([]);
  }

  /** Under eviction a key ends before it is due, so only samples find it. */
  private async makeRoom(list: Bytes): Promise<void> {
    const isDue = (this.index.firstDue.get(list) ?? Infinity) <= this.now;
    const startedAt = performance.now();
    if (!isDue && !(await mayEvictKeysWithTtl(this.connection).catch(() => false))) return;
    await this.onSide(async (side) => {
      if (isDue)
        await new Looks(side, this.now).at(await indexOf(side).claim(list, DUE_FOR_A_NEW_KEY, this.now));
      if (await mayEvictKeysWithTtl(side))
        await this.lookAtSamples(side, list, () => performance.now() - startedAt < COLLECTING_WAIT_MS);
    });
  }

  /** Goes on for as long as it finds something. */
  private async lookAtSamples(side: Connection, list: Bytes, hasTime: () => boolean): Promise<void> {
    do {
      const drawn = await indexOf(side).sample(list, SAMPLES_FOR_A_NEW_KEY);
      const areSuspects = await fanOutOver(drawn, (entry) => isSuspect(side, entry));
      if (!areSuspects.includes(true)) return;
      await new Looks(side, this.now).at(drawn.filter((_, at) => areSuspects[at]));
    } while (hasTime());
  }

  /** It never rejects. */
  private async onSide(work: (side: Connection) => Promise<void>): Promise<void> {
    const side = this.side.get();
    if (!side) return;
    indexOf(side).joinKnowledgeOf(this.index);
    ownCollector(side).isOfSideConnection = true;
    await work(side).catch((error: unknown) => {
      if (isConnectionFailure(error)) this.side.discard(side);
      this.noteFailure(error);
    });
  }

  private noteFailure(error: unknown): void {
    // The user may well have the right to other keys.
    if (error instanceof NoIndex) return;
    if (isDenial(error) || isReplyError(error, 'READONLY')) this.pausedUntil = performance.now() + PAUSE_MS;
    else if (!isTransient(error)) this.warn(error);
  }

  private warn(error: unknown): void {
    if (this.hasWarned) return;
    this.hasWarned = true;
    process.emitWarning(
      `keyshard cannot free what expired keys leave behind: ${neutralize(messageOf(error))}`,
      {
        code: 'KEYSHARD_NOT_COLLECTED',
      },
    );
  }
}

const ownCollector = perDatabase((connection) => new Collector(connection));
const delegates = new WeakMap<Connection, () => Collector>();

export function collectorOf(connection: Connection): Collector {
  return delegates.get(connection)?.() ?? ownCollector(connection);
}

/** For the proxy, whose many short connections share a few collectors. */
export function collectThrough(connection: Connection, choose: () => Collector): void {
  delegates.set(connection, choose);
}
