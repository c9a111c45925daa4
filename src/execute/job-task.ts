import {
  NOT_LOADED,
  peekLayout,
  reloadLayout,
  type Whereabouts,
  whereaboutsIn,
} from '../collections/layout-cache';
import type { Layout } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { countRetry } from '../redis/counters';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { asRedisWould } from './unsupported';
import {
  ALONE,
  ON_A_PLAIN_KEY,
  type Plan,
  type Task,
  TO_LOAD_LAYOUTS,
  type TurnControl,
} from './scheduler/task';

const LOADS_IN_FLIGHT = 256;
/** A command on more keys than this gets no group (see `Plan`), since the group's name would take long to compare. */
const MOST_KEYS_IN_A_GROUP = 64;

/** Where each of a job's keys is. */
export type Places = Map<Bytes, Whereabouts>;

/** An attempt resolves to this if it has applied nothing, and the job should start again. */
export const AGAIN = Symbol('again');

/** One way to run a job. */
export interface Attempt {
  readonly plan: Plan;
  /** What it resolves to goes to the job's `succeed`, unless that is AGAIN. */
  run(turn: TurnControl): Promise<unknown>;
}

/** A command or a transaction of the application's, on keys that may be sharded. */
export interface Job {
  readonly writes: boolean;
  /** Its keys that are in scope. */
  readonly keys: readonly Bytes[];
  /**
   * A step that must run before any attempt, such as asking the server about a command. This is called again after
   * each step, until it gives undefined.
   */
  preparation(): (() => Promise<unknown>) | undefined;
  /** The attempt to make while all its keys are taken to be plain. */
  onPlain(turn: TurnControl): Attempt;
  /**
   * The attempt to make when some of its keys are sharded. It may instead give a task, which takes over from here on.
   */
  onSharded(places: Places): Attempt | Task;
  /** A task that takes over from the job even though its keys are plain, if the job needs one. */
  taskOnPlain?(): Task | undefined;
  /** Whether the failure of an attempt on plain keys may be a fence's doing. */
  mayBeFence(error: unknown): boolean;
  succeed?(outcome: unknown): void;
  fail(error: unknown): void;
  createKeyAhead?(): Promise<void> | undefined;
}

/** The group of the commands that have these words in common. */
export function groupOf(words: readonly string[]): string | undefined {
  return words.length > MOST_KEYS_IN_A_GROUP ? undefined : JSON.stringify(words);
}

/**
 * The plan for a guarded command on plain keys. A command on several keys may be refused because of one of them, and
 * a later call on another must not overtake it then. So only commands with the same keys in scope may follow it
 * before its reply, since they would be refused too.
 */
export function planOnPlain(keysInScope: readonly Bytes[], keyCount: number): Plan {
  if (keyCount <= 1 || keysInScope.length === 0) return ON_A_PLAIN_KEY;
  return { follows: ON_A_PLAIN_KEY.follows, leads: groupOf(keysInScope) };
}

/** Runs a job where its keys are taken to be, and again where they really are if Redis refuses it. */
export class JobTask implements Task {
  readonly writes: boolean;
  private successor: Task | undefined = undefined;
  private attempt: Attempt | undefined = undefined;
  private isOnPlain = true;
  /**
   * The layouts that were loaded for the next attempt. They are kept here because the cache may not have room for all
   * the keys of one command.
   */
  private loaded: Layout[] | undefined = undefined;
  /** What the last attempt on plain keys failed with, and how many in a row have. */
  private refusal: unknown = undefined;
  private timesRefused = 0;

  constructor(
    private readonly connection: Connection,
    private readonly job: Job,
  ) {
    this.writes = job.writes;
  }

  get keysInDoubt(): readonly Bytes[] {
    return this.job.keys;
  }

  createKeyAhead(): Promise<void> | undefined {
    return this.job.createKeyAhead?.();
  }

  plan(turn: TurnControl): Plan | undefined {
    if (!this.successor) {
      const next = this.nextStep(turn);
      if ('start' in next) this.successor = next;
      else this.attempt = next;
    }
    return this.successor ? this.successor.plan(turn) : this.attempt!.plan;
  }

  start(turn: TurnControl): void {
    if (this.successor) {
      this.successor.start(turn);
      return;
    }
    this.loaded = undefined;
    try {
      this.attempt!.run(turn).then(
        (outcome) => (outcome === AGAIN ? turn.repeat() : this.succeed(turn, outcome)),
        (error: unknown) => this.recover(turn, error),
      );
    } catch (error) {
      this.fail(turn, error);
    }
  }

  private nextStep(turn: TurnControl): Attempt | Task {
    const { job } = this;
    const prepare = job.preparation();
    if (prepare) return this.goingOnAfter(ALONE, prepare);
    const places = this.loaded?.map(whereaboutsIn) ?? job.keys.map((key) => peekLayout(this.connection, key));
    this.isOnPlain = places.every((place) => place === null);
    if (this.isOnPlain) return this.finalRefusal(turn) ?? job.taskOnPlain?.() ?? job.onPlain(turn);
    if (places.includes(NOT_LOADED)) return this.goingOnAfter(TO_LOAD_LAYOUTS, () => this.loadLayouts());
    return job.onSharded(new Map(job.keys.map((key, at) => [key, places[at] as Whereabouts])));
  }

  /** An attempt that only takes a step, and then has the job start again. A failure of the step is the job's. */
  private goingOnAfter(plan: Plan, step: () => Promise<unknown>): Attempt {
    this.isOnPlain = false;
    return { plan, run: () => step().then(() => AGAIN) };
  }

  /**
   * Decides about a job whose keys refused it and then turned out to be plain. It gives an attempt that fails with
   * the same error, or undefined if the job should be tried again:
   * - A job that a later call has overtaken always fails, since a repeat would be out of order.
   * - After RELOAD, which only keyshard gives, the job is tried again.
   * - Any other error may be Redis's own. The job gets one more try only if a key has ever been sharded, since that
   * key may have been a fence a moment ago.
   */
  private finalRefusal(turn: TurnControl): Attempt | undefined {
    const { refusal, loaded } = this;
    if (this.timesRefused === 0) return undefined;
    const wasNeverSharded = loaded?.every(({ stored }) => stored === '');
    const isRedisOwnError = !isReplyError(refusal, RELOAD) && (this.timesRefused > 1 || wasNeverSharded);
    if (!isRedisOwnError && !turn.wasOvertaken) return undefined;
    const failNow = (): never => {
      throw refusal;
    };
    return { plan: ON_A_PLAIN_KEY, run: failNow };
  }

  private async loadLayouts(): Promise<void> {
    const load = (key: Bytes): Promise<Layout> => reloadLayout(this.connection, key);
    this.loaded = await fanOutOver(this.job.keys, load, LOADS_IN_FLIGHT);
  }

  private recover(turn: TurnControl, error: unknown): void {
    const isForLayout = this.isOnPlain ? this.job.mayBeFence(error) : isReplyError(error, RELOAD);
    if (!isForLayout) {
      this.fail(turn, error);
      return;
    }
    this.refusal = error;
    this.timesRefused = this.isOnPlain ? this.timesRefused + 1 : 0;
    turn.lead(undefined);
    const repeat = (): void => {
      // On keys that were never sharded the error is the application's own, and stands.
      if (this.loaded!.some(({ stored }) => stored !== '')) countRetry('layout');
      turn.repeat();
    };
    this.loadLayouts().then(repeat, (failure: unknown) => this.fail(turn, failure));
  }

  private succeed(turn: TurnControl, outcome: unknown): void {
    turn.end(this.isOnPlain);
    this.job.succeed?.(outcome);
  }

  private fail(turn: TurnControl, error: unknown): void {
    // On plain keys the error is not reworded, since it may come from the application's own script.
    this.job.fail(this.isOnPlain ? error : asRedisWould(error));
    turn.end();
  }
}
