import { mayEvictKeysWithTtl } from '../../layout/eviction';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { atMost } from '../../waiting';
import { type Entry, nextLook, type Subject } from './entries';
import { indexOf, type KeyIndex, LISTS } from './key-index';
import { Lister, withinACall } from './lister';
import { isSuspect, lookAtDue, Looks } from './looks';
import { Setbacks } from './setbacks';
import { SideConnection } from './side-connection';

export const ROUND_MS = 1000;
const LISTS_READ_A_SECOND = 2;
const SAMPLES_IN_A_ROUND = 2;
const SAMPLES_FOR_A_NEW_KEY = 4;
const DUE_FOR_A_NEW_KEY = 2;
const CLOCK_EVERY_MS = 60_000;
/** Work that takes longer than this, as on a dead node, no longer keeps other work from starting. */
const STUCK_MS = 5000;
/** The longest that making a key waits for its share of the collecting. */
const COLLECTING_WAIT_MS = 20;

/**
 * One client's share in freeing what ended keys have left. It has no timer: calls drive it. Its reads leave in the
 * tick of a call, on the client's own connection, and all that follows from them goes on a second one.
 */
export class Collector {
  readonly lister: Lister;
  private readonly index: KeyIndex;
  private readonly side: SideConnection;
  private readonly setbacks = new Setbacks();
  private samples: Entry[] = [];
  private listsRead = Math.floor(Math.random() * LISTS);
  private lastRoundAt = performance.now();
  private clockReadAt = -Infinity;
  private workingSince = -Infinity;
  private hasMoreWork = false;

  constructor(private readonly connection: Connection) {
    this.index = indexOf(connection);
    this.lister = new Lister(this.index, this.setbacks);
    this.side = new SideConnection(connection, connection.database);
  }

  get now(): number {
    return this.index.now;
  }

  /** For every call. `names` are keys, or starts of keys, whose indexes this client should collect. */
  noteCall(names: Bytes | readonly Bytes[]): void {
    const rounds = (performance.now() - this.lastRoundAt) / ROUND_MS;
    if (rounds < 1) return;
    this.lastRoundAt = performance.now();
    // A client that seldom calls reads more each time.
    const lists = Math.min(LISTS, Math.floor(rounds) * LISTS_READ_A_SECOND);
    // Behind the call itself, and before its caller can have had a reply.
    process.nextTick(() => this.round([names].flat(), lists));
  }

  round(names: readonly Bytes[], lists = LISTS_READ_A_SECOND): void {
    if (this.connection.client.status !== 'ready' || this.setbacks.isPaused) return;
    for (const name of names) this.index.remember(name);
    this.lister.retryUnwritten();
    this.readIndex(lists).then(
      (suspects) => this.work(suspects),
      (error: unknown) => this.setbacks.note(error),
    );
  }

  /** Lists a key that is about to be made, and collects at least as much as that adds. A caller may wait for either. */
  listNew(subject: Subject, deadline: number | null): { listing: Promise<void>; collecting: Promise<void> } {
    const listed = this.lister.write(subject, nextLook(deadline, this.now), true);
    const collecting = listed.then((list) => list && this.makeRoom(list));
    return { listing: withinACall(listed), collecting: atMost(COLLECTING_WAIT_MS, collecting) };
  }

  /** For work that should not wait for the next call. */
  collectSoon(subject: Subject): void {
    void this.lister.write(subject, { at: 0, reason: 'overdue' }, true).then((list) => list && this.work([]));
  }

  close(): void {
    this.side.close();
  }

  /** Learns what is due in a few lists, and draws entries for the next round. Resolves to the last round's suspects. */
  private async readIndex(lists: number): Promise<Entry[]> {
    const { connection, index } = this;
    const reads: Promise<unknown>[] = [];
    if (performance.now() - this.clockReadAt > CLOCK_EVERY_MS) {
      this.clockReadAt = performance.now();
      reads.push(index.readClock());
    }
    const samples = this.samples.splice(0);
    // The index may list keys that this user has no right to.
    const verdicts = Promise.all(samples.map((entry) => isSuspect(connection, entry).catch(() => false)));
    for (let read = 0; read < lists; read++) reads.push(index.readInTurn(this.listsRead++));
    const filled = [...index.firstDue.keys()];
    const drawnFrom = filled[Math.floor(Math.random() * filled.length)];
    if (drawnFrom)
      reads.push(index.sample(drawnFrom, SAMPLES_IN_A_ROUND).then((drawn) => (this.samples = drawn)));
    await Promise.all(reads);
    const areSuspects = await verdicts;
    return samples.filter((_, at) => areSuspects[at]);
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
    ownCollector(side).lister.isOff = true;
    await work(side).catch((error: unknown) => {
      if (isConnectionFailure(error)) this.side.discard(side);
      this.setbacks.note(error);
    });
  }
}

const ownCollector = perDatabase((connection) => new Collector(connection));
const delegates = new WeakMap<Connection, () => Collector>();

export function collectorOf(connection: Connection): Collector {
  return delegates.get(connection)?.() ?? ownCollector(connection);
}

export function listerOf(connection: Connection): Lister {
  return collectorOf(connection).lister;
}

/** For the proxy, whose many short connections share a few collectors. */
export function collectThrough(connection: Connection, choose: () => Collector): void {
  delegates.set(connection, choose);
}
