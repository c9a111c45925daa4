import { performance } from 'node:perf_hooks';
import { hasCode } from '../../errors';
import { mayEvictKeysWithTtl, mayHaveEvicted } from '../../layout/eviction';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure, isReplyError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { atMost } from '../../waiting';
import { type IndexEntry, nextLook, type Subject } from './entries';
import { indexOf, type KeyIndex, LISTS } from './key-index';
import { Lister, withinACall } from './lister';
import { isSuspect, Looks } from './looks';
import { Setbacks } from './setbacks';
import { SideConnection } from './side-connection';

/** How often a client that is in use does a *round*: it reads a little of the index, and frees what that shows to be due. */
export const ROUND_MS = 1000;
const LISTS_READ_A_SECOND = 2;
const SAMPLES_IN_A_ROUND = 2;
const SAMPLES_FOR_A_NEW_KEY = 4;
const SAMPLES_WHEN_FULL = 8;
const ATTEMPTS_WHEN_FULL = 4;
const DUE_FOR_A_NEW_KEY = 2;
const CLOCK_EVERY_MS = 60_000;
/** Work that takes longer than this, as on a dead node, no longer keeps other work from starting. */
const STUCK_MS = 5000;
/** The longest that making a key waits for its share of the collecting. */
const COLLECTING_WAIT_MS = 20;
/** The server filled up after it had queued a transaction's commands. It has applied none of them. */
const OOM_AT_EXEC = 'EXECABORT Transaction discarded because of: OOM';

/** Gives a function that says whether less than a round has passed since this call. */
function lastingARound(): () => boolean {
  const endsAt = performance.now() + ROUND_MS;
  return () => performance.now() < endsAt;
}

/**
 * One client's share in freeing what ended keys have left. It has no timer: calls drive it. Its reads of the index are
 * sent in the same tick as a call, on the client's own connection. The work that they lead to goes on a second one.
 *
 * It finds work in two ways. Entries of the index fall *due*. And a random sample of the others may turn up *suspects*:
 * keys that are gone, or that will expire sooner than their entry says.
 */
export class Collector {
  readonly lister: Lister;
  private readonly index: KeyIndex;
  private readonly side: SideConnection;
  private readonly setbacks = new Setbacks();
  /** Drawn in one round, and tested in the next. */
  private samples: IndexEntry[] = [];
  private listsRead = Math.floor(Math.random() * LISTS);
  private lastRoundAt = performance.now();
  private clockReadAt = -Infinity;
  private workingSince = -Infinity;
  private hasMoreWork = false;
  private makingRoom: Promise<void> | undefined;
  private foundEvictedAt = -Infinity;

  constructor(private readonly connection: Connection) {
    this.index = indexOf(connection);
    this.lister = new Lister(this.index, this.setbacks);
    this.side = new SideConnection(connection, connection.database);
  }

  /** The server's time. */
  get now(): number {
    return this.index.now;
  }

  /**
   * Starts a round if one is due. It is called with every call. `names` are keys, or starts of keys, whose indexes this
   * client should collect.
   */
  noteCall(names: Bytes | readonly Bytes[]): void {
    const rounds = (performance.now() - this.lastRoundAt) / ROUND_MS;
    if (rounds < 1) return;
    this.lastRoundAt = performance.now();
    // A client that seldom calls reads more each time.
    const lists = Math.min(LISTS, Math.floor(rounds) * LISTS_READ_A_SECOND);
    // The round's reads go out behind the call itself, and before its caller can have had a reply and sent more.
    process.nextTick(() => this.round([names].flat(), lists));
  }

  /** Reads the first entry of some of the index's lists, and starts on whatever is due. `lists` is how many to read. */
  round(names: readonly Bytes[], lists = LISTS_READ_A_SECOND): void {
    if (!this.connection.isReady || this.setbacks.isPaused) return;
    for (const name of names) this.index.remember(name);
    this.lister.retryUnwritten();
    this.readIndex(lists).then(
      (suspects) => this.work(suspects),
      (error: unknown) => this.setbacks.note(error),
    );
  }

  /** Lists a key that is about to be made. It also collects some other keys, so that freeing keeps up with creating. */
  async listNew(subject: Subject, deadline: number | null): Promise<void> {
    const listing = this.lister.write(subject, nextLook(deadline, this.now), { replaces: true });
    const collecting = listing.then(async (list) => {
      if (list) await this.collectShare(list, subject.key);
    });
    await withinACall(listing);
    // If garbage is known to be waiting, the caller waits a little. Otherwise it could make keys faster than they are
    // freed.
    const isBehind = this.dueLists().length > 0 || performance.now() - this.foundEvictedAt < ROUND_MS;
    if (isBehind) await atMost(COLLECTING_WAIT_MS, collecting);
  }

  /**
   * Runs a write that can be repeated. Under a `volatile-*` policy Redis evicts only the user's key, which frees
   * little, so the server may be full of the data that such keys have left. If the write fails for lack of memory, this
   * frees that data and tries again.
   */
  async withRoom<Result>(write: () => Promise<Result>): Promise<Result> {
    for (let attempt = 1; ; attempt++) {
      try {
        return await write();
      } catch (error) {
        if (!(await this.makeRoomAfter(error, attempt))) throw error;
      }
    }
  }

  /**
   * Frees memory if a write's `error` calls for that, and resolves to whether to repeat the write. `attempt` counts
   * from 1.
   */
  async makeRoomAfter(error: unknown, attempt: number): Promise<boolean> {
    // A string's new chunks have a TTL until they are committed, so the server evicts them before it refuses anything.
    const isForLackOfRoom = isReplyError(error, 'OOM', OOM_AT_EXEC) || hasCode(error, 'VERSION_GONE');
    if (!isForLackOfRoom || attempt >= ATTEMPTS_WHEN_FULL || !(await this.mayEvict())) return false;
    await this.makeRoom();
    return true;
  }

  /** Makes a key's entry due, and starts on it without waiting for the next call. */
  collectSoon(subject: Subject): void {
    const listing = this.lister.write(subject, { at: 0, reason: 'overdue' }, { replaces: true });
    void listing.then(async (list) => {
      if (list) await this.work([]);
    });
  }

  close(): void {
    this.side.close();
  }

  /** Learns what is due in a few lists, and draws entries for the next round. Resolves to the last round's suspects. */
  private async readIndex(lists: number): Promise<IndexEntry[]> {
    const { connection, index } = this;
    const reads: Promise<unknown>[] = [];
    if (performance.now() - this.clockReadAt > CLOCK_EVERY_MS) {
      this.clockReadAt = performance.now();
      reads.push(index.readClock());
    }
    const samples = this.samples.splice(0);
    // The index may list keys that this user has no right to.
    const verdicts = Promise.all(samples.map((entry) => isSuspect(connection, entry).catch(() => false)));
    for (let read = 0; read < lists; read++) {
      reads.push(index.readNthList(this.listsRead));
      this.listsRead++;
    }
    reads.push(this.drawSamples());
    await Promise.all(reads);
    const areSuspects = await verdicts;
    return samples.filter((_, at) => areSuspects[at]);
  }

  /** Draws the next round's samples, from one of the lists that are known to have entries. */
  private async drawSamples(): Promise<void> {
    const filled = [...this.index.firstDue.keys()];
    const list = filled[Math.floor(Math.random() * filled.length)];
    if (list) this.samples = await this.index.sample(list, SAMPLES_IN_A_ROUND);
  }

  private dueLists(): Bytes[] {
    const { now } = this;
    const due = [...this.index.firstDue].filter(([, at]) => at <= now);
    return due.map(([list]) => list);
  }

  /** Frees what is due, for about as long as a round lasts. */
  private async work(suspects: IndexEntry[]): Promise<void> {
    const startedAt = performance.now();
    const lists = this.dueLists();
    if (lists.length === 0 && suspects.length === 0) return;
    // If other work is under way, it is told to run once more when it ends.
    this.hasMoreWork = startedAt - this.workingSince < STUCK_MS;
    if (this.hasMoreWork) return;
    this.workingSince = startedAt;
    const hasTime = lastingARound();
    await this.look(async (looks) => {
      await looks.atDue(lists, hasTime);
      await looks.at(suspects);
    });
    // Redis evicts many keys at a time, so one that is gone suggests more.
    if (suspects.length > 0) await this.makeRoom();
    this.workingSince = -Infinity;
    if (this.hasMoreWork) await this.work([]);
  }

  /** The collecting that comes with making a key. An evicted key ends before it is due, so only samples find it. */
  private async collectShare(list: Bytes, newKey: Bytes): Promise<void> {
    if (this.dueLists().includes(list)) {
      const oneBatchOnly = (): boolean => false;
      await this.look((looks) => looks.atDue([list], oneBatchOnly, DUE_FOR_A_NEW_KEY));
    }
    if (!(await this.mayEvict())) return;
    await this.look(async (looks) => {
      const hasFound = await looks.atSample(list, SAMPLES_FOR_A_NEW_KEY, newKey);
      if (hasFound && (await mayHaveEvicted(looks.connection))) await this.makeRoom();
    });
  }

  /** Samples every list for as long as that finds keys which are gone. Callers at the same time share the work. */
  private makeRoom(): Promise<void> {
    this.foundEvictedAt = performance.now();
    const hasTime = lastingARound();
    this.makingRoom ??= this.look(async (looks) => {
      await looks.atDue(this.dueLists(), hasTime);
      const sampleWhileFinding = async (list: Bytes): Promise<void> => {
        let hasFound = true;
        while (hasFound && hasTime()) hasFound = await looks.atSample(list, SAMPLES_WHEN_FULL);
      };
      await fanOutOver(this.index.listsInUse, sampleWhileFinding, LISTS);
    }).finally(() => {
      this.makingRoom = undefined;
    });
    return atMost(ROUND_MS, this.makingRoom);
  }

  private mayEvict(): Promise<boolean> {
    return mayEvictKeysWithTtl(this.connection).catch(() => false);
  }

  /**
   * Does `work` on the second connection, and never rejects. Looks that must wait for the replicas finish in the
   * background.
   */
  private async look(work: (looks: Looks) => Promise<void>): Promise<void> {
    const side = this.side.get();
    if (!side) return;
    indexOf(side).joinKnowledgeOf(this.index);
    ownCollector(side).lister.isOff = true;
    const fail = (error: unknown): void => {
      if (isConnectionFailure(error)) this.side.discard(side);
      // The application logged in by a command that keyshard did not see, so a copy of its client has no password.
      if (isReplyError(error, 'NOAUTH')) this.setbacks.warn(error);
      this.setbacks.note(error);
    };
    const looks = new Looks(side, () => this.now);
    await work(looks).catch(fail);
    looks.finish().catch(fail);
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

/** Has a connection use another's collector. The proxy's many short connections share a few this way. */
export function collectThrough(connection: Connection, choose: () => Collector): void {
  delegates.set(connection, choose);
}
