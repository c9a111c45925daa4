import { mayHaveExpiredAway } from '../collections/emptiness';
import { NOT_LOADED, type Whereabouts } from '../collections/layout-cache';
import type { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { type Invocation, runAlone } from '../commands/atomic';
import { popOrWait } from '../commands/blocking';
import type { Caller, Command, Direct } from '../commands/command';
import { normalized } from '../commands/replies';
import { COMMANDS, prepare } from '../commands/table';
import { KeyshardError } from '../errors';
import { wrongType } from '../layout/kinds';
import type { Layout } from '../layout/stored-key';
import { isRefusal } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { countRetry } from '../redis/counters';
import { isReplyError } from '../redis/failures';
import { quoted } from '../redis/quoting';
import type { Reply, Shape } from '../redis/replies';
import { mayRepeatWithRoom } from './full-server';
import { asRedisWould, countIfUnsupported, errorOfRecent } from './unsupported';
import {
  ALONE,
  ON_A_PLAIN_KEY,
  type Plan,
  type Task,
  TO_LOAD_LAYOUTS,
  type TurnControl,
} from './scheduler/task';
import { goesAsScript, planForScript, sendScriptOn } from './script-choice';

const CREATING = Symbol('creating');
/**
 * The plan for a write to a plain key that should be created sharded. The write is refused if the key is absent,
 * while a later call of another kind would go through, so such writes are a group of their own.
 */
const IF_KEY_EXISTS: Plan = { follows: CREATING, leads: CREATING };

/**
 * A call of a command in the table. If it has a direct form, calls that were made for the same layout follow each
 * other without waiting: a shard that refuses one refuses all the later ones too, and they are repeated in order.
 * Calls that go as scripts follow each other in the same way. Any other call runs alone.
 */
export class TableCall implements Task {
  readonly writes: boolean;
  /** Unset while its arguments are being encoded. */
  private invocation: Invocation | undefined = undefined;
  /** Set for a call of a drop-in client, which may be part of a sequence. */
  keysInDoubt?: readonly Bytes[];
  /** Its key was found or created a moment ago, so a write should not be refused for want of the key. */
  expectsKey = false;
  private planned: Plan = ALONE;
  private isScript = false;
  private whereabouts: Whereabouts = null;
  /** When it first waited for its key's layout. */
  private loadingSince: number | undefined = undefined;
  private timesFull = 0;
  private failure: { readonly error: unknown } | undefined = undefined;

  constructor(
    private readonly effect: Effect,
    private readonly resolve: (reply: Reply, shape: Shape) => void,
    private readonly reject: (error: unknown) => void,
  ) {
    this.writes = effect !== 'read';
  }

  /** Checks the call's arguments, and throws if they are bad. */
  prepare(caller: Caller, name: Keyword, args: Bytes[], command?: Command): void {
    this.invocation = { caller, name, args, call: prepare(caller, name, args, command) };
  }

  /** Makes the call fail with `error` when its turn comes, for arguments that could not be prepared. */
  failWith(error: unknown): void {
    this.failure = { error };
  }

  plan(): Plan | undefined {
    const { invocation } = this;
    if (!invocation) return this.failure && ALONE;
    const { direct } = invocation.call;
    this.planned = direct ? this.planDirect(invocation, direct) : ALONE;
    return this.planned;
  }

  start(turn: TurnControl): void {
    const { invocation } = this;
    try {
      if (!invocation) throw this.failure!.error;
      if (this.planned === ALONE) this.runByItself(turn, invocation);
      else if (this.planned === TO_LOAD_LAYOUTS) this.loadLayout(turn, invocation.call.direct!.key);
      else this.sendDirect(turn, invocation, invocation.call.direct!);
    } catch (error) {
      this.fail(turn, error);
    }
  }

  private planDirect(invocation: Invocation, direct: Direct): Plan {
    const { key } = direct;
    const whereabouts = key.peek(this.loadingSince);
    if (whereabouts === NOT_LOADED) return TO_LOAD_LAYOUTS;
    this.whereabouts = whereabouts;
    if (key.isOtherType(whereabouts)) return ALONE;
    this.isScript = whereabouts !== null && goesAsScript(invocation, direct, whereabouts);
    if (this.isScript) return planForScript(whereabouts!);
    if (!direct.worksAt(whereabouts)) return ALONE;
    if (!whereabouts) return this.effect === 'grow' && key.creation ? IF_KEY_EXISTS : ON_A_PLAIN_KEY;
    const group = this.groupOn(whereabouts, direct);
    return { follows: group, leads: group };
  }

  /**
   * The group of a direct call on a sharded key. The values serve only as distinct names. Without a TTL on the key,
   * all calls share one group. With one, two kinds of call each get a group of their own:
   * - Removals, since they may leave the key empty, and it must then be deleted before a later write.
   * - Writes that first look whether all the key's fields have expired.
   *
   * A call of both kinds has no group.
   */
  private groupOn(layout: Layout, { mayEmpty }: Direct): unknown {
    if (!layout.ttl) return layout.stored;
    if (this.effect === 'grow' && mayHaveExpiredAway(layout)) return mayEmpty ? undefined : layout.ttl;
    return mayEmpty ? layout : layout.stored;
  }

  private runByItself(turn: TurnControl, invocation: Invocation): void {
    const { waiting } = invocation.call;
    const running = waiting ? popOrWait(invocation, waiting) : runAlone(invocation);
    running.then(
      (reply) => {
        turn.end();
        this.resolve(reply, invocation.call.shape);
      },
      (error: unknown) => this.fail(turn, error),
    );
  }

  private loadLayout(turn: TurnControl, key: LiveKey): void {
    this.loadingSince ??= performance.now();
    this.repeatAfter(turn, key.reload());
  }

  private sendDirect(turn: TurnControl, invocation: Invocation, direct: Direct): void {
    const { whereabouts, isScript } = this;
    const { shape } = invocation.call;
    const request = isScript ? sendScriptOn(invocation, direct, whereabouts!) : direct.send(whereabouts);
    request.then(
      (reply) => {
        turn.end(whereabouts === null);
        this.resolve(normalized(shape, reply), shape);
      },
      (error: unknown) => {
        if (isRefusal(error)) this.repeatAfter(turn, this.recover(turn, direct.key));
        else if (isScript && direct.key.connection.learnsOfSlots(error)) turn.repeat();
        else if (isReplyError(error, 'OOM')) this.repeatAfter(turn, this.makeRoom(turn, direct.key, error));
        else this.fail(turn, error);
      },
    );
    if (this.takesOneRoundTrip) turn.sent();
  }

  /**
   * Whether the command is sent at once, with no other step. It is not during a move, or just after a move or a
   * rename, when a shard needs work first. Nor is a write that may have to create its key, or to look whether it is
   * empty.
   */
  private get takesOneRoundTrip(): boolean {
    const manifest = this.whereabouts?.manifest;
    if (!manifest) return this.planned !== IF_KEY_EXISTS || this.expectsKey;
    const looksFirst = !this.isScript && this.effect === 'grow' && mayHaveExpiredAway(this.whereabouts!);
    return manifest.phase === 'rest' && manifest.unconfirmed.length === 0 && !looksFirst;
  }

  private async recover(turn: TurnControl, key: LiveKey): Promise<void> {
    const { whereabouts: refused, planned } = this;
    turn.lead(undefined);
    await key.afterRefusal(refused, this.effect);
    // The call is repeated unless a later one has overtaken it. Only a plain key can take a call after refusing one,
    // and that key held something else at the time, so the refusal stands.
    if (refused || !turn.wasOvertaken) {
      countRetry('layout');
      return;
    }
    if (planned === ON_A_PLAIN_KEY) {
      throw wrongType(key.name, 'key of another type', key.expected?.noun ?? 'plain key');
    }
    throw new KeyshardError(
      'UNAVAILABLE',
      `A write to ${quoted(key.name)} was not applied: other code created the key between it and a later write. Try again.`,
    );
  }

  private async makeRoom(turn: TurnControl, { connection }: LiveKey, error: Error): Promise<void> {
    this.timesFull++;
    if (!(await mayRepeatWithRoom(connection, turn, error, this.timesFull))) throw error;
  }

  private repeatAfter(turn: TurnControl, step: Promise<unknown>): void {
    step.then(
      () => turn.repeat(),
      (error: unknown) => this.fail(turn, error),
    );
  }

  private fail(turn: TurnControl, error: unknown): void {
    turn.end();
    const { invocation } = this;
    const failure = asRedisWould(error);
    if (invocation) countIfUnsupported(invocation.name, failure);
    if (invocation && COMMANDS.get(invocation.name)!.isRecent) {
      const { caller, name, args } = invocation;
      void errorOfRecent(caller.connection, name, args, failure).then(this.reject);
    } else {
      this.reject(failure);
    }
  }
}
