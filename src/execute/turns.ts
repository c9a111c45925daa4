import type { Bytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';

/** Calls may overlap if none of them writes, or if they are of one group and so keep their order by themselves. */
export interface Manner {
  readonly writes: boolean;
  /** It is read when the call's turn comes. */
  readonly group?: unknown;
}

export const READ: Manner = { writes: false };
export const WRITE: Manner = { writes: true };

/** One call's place among the calls on a key. */
export interface Turn extends Manner {
  /** These two belong to the lane. */
  number: number;
  next: Turn | undefined;
  /** Asked whenever it might start, so it may choose its group then. While it says no, later calls wait too. */
  isReady(): boolean;
  /** It must `leave` or `sendBack` later, not from here. */
  start(): void;
}

interface Lanes {
  readonly byKey: Map<Bytes, Lane>;
  /** It is kept while idle, since a Map is slow to lose and regain an entry with each call. */
  lastOpened: Lane | undefined;
}

const lanesOf = perClient((): Lanes => ({ byKey: new Map(), lastOpened: undefined }));

/** The calls of one client on one key. */
export class Lane {
  private entered = 0;
  private running = 0;
  private writers = 0;
  private group: unknown = undefined;
  private first: Turn | undefined = undefined;
  private last: Turn | undefined = undefined;
  private sentBack: Turn[] | undefined = undefined;
  private newestApplied = 0;
  private newestWrite = 0;

  private constructor(
    private readonly lanes: Lanes,
    private readonly key: Bytes,
  ) {}

  /** The caller enters it at once. */
  static of(connection: Connection, key: Bytes): Lane {
    const lanes = lanesOf(connection);
    const known = lanes.byKey.get(key);
    if (known) return known;
    const [previous, lane] = [lanes.lastOpened, new Lane(lanes, key)];
    lanes.byKey.set(key, (lanes.lastOpened = lane));
    previous?.closeIfIdle();
    return lane;
  }

  enter(turn: Turn): void {
    turn.number = ++this.entered;
    if (!this.first && !this.sentBack && this.admit(turn)) return turn.start();
    if (this.first) this.last!.next = turn;
    else this.first = turn;
    this.last = turn;
  }

  leave(turn: Turn, wasApplied = false): void {
    this.running--;
    if (turn.writes) this.writers--;
    if (wasApplied) {
      this.newestApplied = Math.max(this.newestApplied, turn.number);
      if (turn.writes) this.newestWrite = Math.max(this.newestWrite, turn.number);
    }
    this.proceed();
  }

  /** For a call that was not applied. It starts again in its old place, once those beside it have ended. */
  sendBack(turn: Turn): void {
    (this.sentBack ??= []).push(turn);
    this.leave(turn);
  }

  /** Whether a write of this group would start at once. */
  static isOpen(connection: Connection, key: Bytes, group: unknown): boolean {
    const lane = lanesOf(connection).byKey.get(key);
    return !lane || (!lane.first && !lane.sentBack && (lane.running === 0 || group === lane.group));
  }

  /** No more calls join those that are running. */
  closeGroup(): void {
    this.group = undefined;
  }

  /** For a running call that had closed its group. */
  openGroup({ group }: Turn): void {
    this.group = group;
    this.proceed();
  }

  /** A later call, whose order with this one matters, has been applied. */
  hasOvertaken(turn: Turn): boolean {
    return (turn.writes ? this.newestApplied : this.newestWrite) > turn.number;
  }

  /** No call has been made on the key since this one. */
  isLast(turn: Turn): boolean {
    return turn.number === this.entered;
  }

  /** Starts what can start. */
  proceed(): void {
    if (this.sentBack) {
      if (this.running > 0) return;
      for (const turn of this.sentBack.sort((a, b) => b.number - a.number)) {
        if (!this.first) this.last = turn;
        [turn.next, this.first] = [this.first, turn];
      }
      this.sentBack = undefined;
    }
    for (let turn; (turn = this.first) && this.admit(turn); turn.start()) {
      [this.first, turn.next] = [turn.next, undefined];
    }
    if (this !== this.lanes.lastOpened) this.closeIfIdle();
  }

  private closeIfIdle(): void {
    if (this.running === 0 && !this.first) this.lanes.byKey.delete(this.key);
  }

  private admit(turn: Turn): boolean {
    if (!turn.isReady()) return false;
    const { writes, group } = turn;
    const isSameGroup = group !== undefined && group === this.group;
    if (this.running > 0 && !isSameGroup && (writes || this.writers > 0)) return false;
    this.group = this.running === 0 || isSameGroup ? group : undefined;
    this.running++;
    if (writes) this.writers++;
    return true;
  }
}

class Place implements Turn {
  number = 0;
  next: Turn | undefined;
  group: unknown;
  readonly writes: boolean;

  constructor(
    private readonly manner: Manner,
    readonly start: () => void,
  ) {
    this.writes = manner.writes;
  }

  isReady(): boolean {
    this.group = this.manner.group;
    return true;
  }
}

/** Runs `work` once it can no longer overtake an earlier call on `key`, and holds back the later ones. */
export function inTurn<Result>(
  connection: Connection,
  key: Bytes,
  manner: Manner,
  work: () => Promise<Result>,
): Promise<Result> {
  return new Promise((resolve, reject) => {
    const lane = Lane.of(connection, key);
    const fail = (error: unknown): void => (lane.leave(place), reject(error));
    const place = new Place(manner, () => {
      try {
        work().then((result) => (lane.leave(place), resolve(result)), fail);
      } catch (error) {
        queueMicrotask(() => fail(error));
      }
    });
    lane.enter(place);
  });
}

/** As `inTurn`, on several keys. It enters all their lanes at one instant, so no two calls can wait for each other. */
export function inTurns<Result>(
  connection: Connection,
  manners: ReadonlyMap<Bytes, Manner>,
  work: () => Promise<Result>,
): Promise<Result> {
  let [waiting, begin] = [manners.size, (): void => undefined];
  const result = new Promise<void>((resolve) => (begin = resolve)).then(work);
  for (const [key, manner] of manners) {
    void inTurn(connection, key, manner, () => {
      if (--waiting === 0) begin();
      return result.catch(() => undefined);
    });
  }
  return result;
}
