import type { Bytes } from '../../redis/bytes';

// What the scheduler and a call know of each other. docs/protocol.md describes the rules under "The order of calls".

/**
 * How an attempt may overlap with others on its keys. A group is any value that names a set of attempts which keep
 * their order by themselves: if Redis refuses one of them, it refuses all the later ones too. For example, HSETs on a
 * plain key follow and lead one group. A script on that key and another follows that group too, but leads one of its own.
 */
export interface Plan {
  /** It may start while attempts of this group are still under way. */
  readonly follows?: unknown;
  /**
   * The group that the attempt belongs to. With none, later calls wait until it ends. Reads overlap with reads in any
   * case.
   */
  readonly leads?: unknown;
}

export const ALONE: Plan = {};

/** The group of commands that are sent to a plain key, and that a fence would refuse. */
const PLAIN_KEY = Symbol('plain key');
export const ON_A_PLAIN_KEY: Plan = { follows: PLAIN_KEY, leads: PLAIN_KEY };

const LOADING = Symbol('loading');
/** For an attempt that only loads its keys' layouts. */
export const TO_LOAD_LAYOUTS: Plan = { follows: LOADING, leads: LOADING };

/** One call, which may take several attempts. */
export interface Task {
  readonly writes: boolean;
  /**
   * Chooses how the next attempt will run. It may be asked several times, and sends nothing of the call. Undefined
   * means that the call is not ready, and later calls on its keys wait too, until `reconsider`.
   */
  plan(turn: TurnControl): Plan | undefined;
  /** Begins the attempt that was last planned. It must not throw, and leads to one `end` or one `repeat`. */
  start(turn: TurnControl): void;
  /** Its keys in scope, which could turn out to be sharded and refuse it. A sequence confirms their layouts ahead of it. */
  readonly keysInDoubt?: readonly Bytes[];
  /**
   * If the call would have to create its key first, this does that now, for a sequence. Otherwise it gives undefined.
   */
  createKeyAhead?(): Promise<void> | undefined;
}

/** A call's place among the other calls of its connection. */
export interface TurnControl {
  /** No earlier call is under way on its keys. */
  readonly isFirst: boolean;
  /** No later call has been made on its keys. */
  readonly isLast: boolean;
  /** A call that has to come after this one has been started. */
  readonly isFollowed: boolean;
  /** A later call, whose order with this one matters, has been applied. So this one cannot be repeated. */
  readonly wasOvertaken: boolean;

  /**
   * Says that the attempt has sent everything that it will apply. The rest of its sequence may then go on, but only
   * if its keys have been confirmed: otherwise the attempt could still be refused.
   */
  sent(): void;
  /** Changes the group of an attempt that is under way. With undefined, no more calls follow it. */
  lead(group: unknown): void;
  /** For an attempt that applied nothing. The call starts again in its old place, once those beside it have ended. */
  repeat(): void;
  /**
   * Ends the call. `wasApplied` says that a plain key took the command. An earlier call that the key refused has then
   * been overtaken: see `wasOvertaken`.
   */
  end(wasApplied?: boolean): void;
  /** Has the scheduler plan the call again, now that it is ready. */
  reconsider(): void;
}
