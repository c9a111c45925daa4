import type { Bytes } from '../../redis/bytes';
import type { Turn, TurnObserver } from './turn';

/** The client's cache of layouts must have room for all that is confirmed. */
const MOST_CONFIRMED_AT_ONCE = 5000;

/** Confirms that keys are where the client takes them to be, and corrects its cache where they are not. */
export type Confirm = (keys: Bytes[]) => Promise<void>;

/**
 * The commands of one pipeline, or of one client of the proxy, which must take effect in order whatever their keys.
 * Each waits until the ones before it have been *sent for good*, which means that they can no longer be refused. A
 * command on a key that may be sharded is sent for good only if that key's layout was confirmed just before.
 * Otherwise later commands wait until it ends.
 */
export class Sequence implements TurnObserver {
  /**
   * The latest *run*: one turn, or consecutive turns on one key, whose queue keeps them in order. A turn leaves the
   * set when it has been sent for good.
   */
  private readonly latestRun = new Set<Turn>();
  private latestKey: Bytes | undefined;
  private latest: Turn | undefined;
  /** The turns that have neither started nor been confirmed, in order, each with its `endsConfirmation`. */
  private readonly unconfirmed = new Map<Turn, boolean>();
  /**
   * The unconfirmed turns whose reply a later turn would have to wait for. In `HSET a, HSET b, PUBLISH` that is each
   * HSET.
   */
  private readonly costly = new Set<Turn>();

  constructor(private readonly confirm: Confirm) {}

  /** A command that is sent now takes effect after all the earlier ones. */
  get isIdle(): boolean {
    return this.latestRun.size === 0;
  }

  /**
   * Records that a later command need not wait for the latest turn, as when it is sent without a turn of its own. The
   * sequence must be idle.
   */
  notePassed(): void {
    this.latest?.noteFollowed();
    this.latest = undefined;
  }

  /**
   * `endsConfirmation` is for a command that may change the database, or wait for any length of time. A confirmation
   * made before such a command says nothing about the commands after it.
   */
  add(turn: Turn, endsConfirmation: boolean): void {
    const key = turn.queues.length === 1 ? turn.queues[0]!.key : undefined;
    if (key === undefined || key !== this.latestKey) this.startRun(turn);
    this.latestKey = key;
    this.latest = turn;
    this.latestRun.add(turn);
    this.unconfirmed.set(turn, endsConfirmation);
    turn.observedBy(this);
  }

  /** Confirms the waiting turns if at least two are costly. That takes one round trip, and saves one for each. */
  beforeStart(turn: Turn): void {
    const isInDoubt = (turn.task.keysInDoubt?.length ?? 0) > 0;
    if (isInDoubt && this.costly.size >= 2 && this.unconfirmed.get(turn) === false) this.confirmAhead(turn);
    this.unconfirmed.delete(turn);
    this.costly.delete(turn);
  }

  onSent(turn: Turn): void {
    this.latestRun.delete(turn);
  }

  onEnd(turn: Turn): void {
    this.latestRun.delete(turn);
  }

  private startRun(first: Turn): void {
    const { latest } = this;
    if (latest && this.unconfirmed.has(latest) && latest.task.keysInDoubt?.length) this.costly.add(latest);
    if (this.isIdle) this.notePassed();
    for (const earlier of this.latestRun) first.waitUntilSent(earlier);
    this.latestRun.clear();
  }

  /** Puts `first` off until it and the turns behind it have been confirmed. If that fails, they go one by one. */
  private confirmAhead(first: Turn): void {
    const turns: Turn[] = [];
    for (const [turn, endsConfirmation] of this.unconfirmed) {
      if (endsConfirmation || turns.length === MOST_CONFIRMED_AT_ONCE) break;
      turns.push(turn);
      this.unconfirmed.delete(turn);
      this.costly.delete(turn);
    }
    const keys = new Set(turns.flatMap(({ task }) => task.keysInDoubt ?? []));
    const markConfirmed = (): void => {
      for (const turn of turns) turn.isConfirmed = true;
    };
    first.delay();
    void this.confirm([...keys])
      .then(() => createKeysAhead(turns))
      .then(markConfirmed, () => undefined)
      .then(() => first.resume());
  }
}

/**
 * Creates, all at once, the sharded keys that `turns` would create one by one at several round trips each. Doing so
 * early changes no reply, since an empty sharded key looks like no key.
 */
async function createKeysAhead(turns: readonly Turn[]): Promise<void> {
  const creations: Promise<void>[] = [];
  // A key that an earlier turn uses is not created ahead, since that turn could delete it again. Even a read deletes
  // an empty sharded key of another type.
  const mayBeDeleted = new Set<Bytes>();
  for (const { task } of turns) {
    const keys = task.keysInDoubt ?? [];
    const creation = keys.some((key) => mayBeDeleted.has(key)) ? undefined : task.createKeyAhead?.();
    if (creation) creations.push(creation);
    else for (const key of keys) mayBeDeleted.add(key);
  }
  await Promise.all(creations);
}
