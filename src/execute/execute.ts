import { NOT_LOADED, type Whereabouts } from '../collections/layout-cache';
import type { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { hasCode, KeyshardError } from '../errors';
import { wrongType } from '../layout/kinds';
import { collectorOf } from '../protocol/collector/collector';
import { isRefusal } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { isReplyError } from '../redis/failures';
import { quoted } from '../redis/quoting';
import { inTurns, Lane, READ, type Turn, WRITE } from './turns';
import type { Call, Caller, Reply, Shape } from '../commands/command';
import { CommandError, WRONG_TYPE } from '../commands/parsing';
import { normalized } from '../commands/replies';
import { COMMANDS, keyIndexes, prepare } from '../commands/table';

/** Groups of calls that may overlap. Direct calls on a key that is not plain are grouped by its manifest. */
const [LOADING, CREATING] = [Symbol('loading'), Symbol('creating')];
export const ON_PLAIN = Symbol('plain');

export function asRedisWould(error: unknown): unknown {
  return hasCode(error, 'WRONG_TYPE') ? new CommandError(WRONG_TYPE, { cause: error }) : error;
}

/**
 * A call on one key, in its lane. Direct calls that were made for the same layout follow each other without
 * waiting: a shard that refuses one refuses all later ones too, and the lane repeats them in order.
 */
class KeyCall implements Turn {
  number = 0;
  next: Turn | undefined = undefined;
  group: unknown = undefined;
  readonly writes: boolean;
  /** Unset while its arguments are being encoded. */
  call: Call | undefined = undefined;
  private whereabouts: Whereabouts | undefined = undefined;
  /** When it first waited for its key's layout. */
  private loadingSince: number | undefined = undefined;
  private timesFull = 0;

  constructor(
    private readonly lane: Lane,
    private readonly effect: Effect,
    private readonly resolve: (reply: Reply, shape: Shape) => void,
    private readonly reject: (error: unknown) => void,
  ) {
    this.writes = effect !== 'read';
  }

  isReady(): boolean {
    if (!this.call) return false;
    const { direct } = this.call;
    const known = direct?.key.peek(this.loadingSince);
    const whereabouts = (this.whereabouts = known === NOT_LOADED ? undefined : known);
    if (!direct) this.group = undefined;
    else if (whereabouts === undefined) this.group = LOADING;
    else if (!direct.worksAt(whereabouts) || direct.key.isOtherType(whereabouts)) this.group = undefined;
    // A removal may end a key that has a TTL, and that must come before a later write.
    else if (whereabouts) this.group = direct.mayEmpty && whereabouts.ttl ? whereabouts : whereabouts.stored;
    // Such a write is refused if the key is absent, where a later call of another kind would go through.
    else this.group = this.effect === 'grow' && direct.key.creation ? CREATING : ON_PLAIN;
    return true;
  }

  start(): void {
    const call = this.call!;
    let request: Promise<unknown>;
    try {
      if (this.group === LOADING) return this.loadLayout(call.direct!.key);
      request = this.group === undefined ? call.run() : call.direct!.send(this.whereabouts as Whereabouts);
    } catch (error) {
      request = Promise.reject(error as Error);
    }
    request.then(
      (reply) => {
        this.lane.leave(this, this.whereabouts === null);
        this.resolve(this.group === undefined ? (reply as Reply) : normalized(call.shape, reply), call.shape);
      },
      (error: unknown) => {
        const isFull = isReplyError(error, 'OOM');
        if (this.group === undefined || !(isFull || isRefusal(error))) return this.fail(error);
        const { key } = call.direct!;
        this.lane.closeGroup();
        this.repeatAfter(isFull ? this.makeRoom(key, error) : this.recover(key));
      },
    );
  }

  private loadLayout(key: LiveKey): void {
    this.loadingSince ??= performance.now();
    this.repeatAfter(key.reload());
  }

  private async recover(key: LiveKey): Promise<void> {
    const refused = this.whereabouts as Whereabouts;
    await key.afterRefusal(refused, this.effect);
    // Only a plain key can take a call after refusing one. It held something else then, so the refusal stands.
    if (refused || !this.lane.hasOvertaken(this)) return;
    if (this.group === ON_PLAIN) {
      throw wrongType(key.name, 'key of another type', key.expected?.noun ?? 'plain key');
    }
    throw new KeyshardError(
      'UNAVAILABLE',
      `A write to ${quoted(key.name)} was not applied: other code created the key between it and a later write. Try again.`,
    );
  }

  /** A later call may have been applied already, so only the last one is repeated. */
  private async makeRoom(key: LiveKey, error: unknown): Promise<void> {
    const isLast = this.lane.isLast(this);
    const isWorthRepeating = await collectorOf(key.connection).makeRoomAfter(error, ++this.timesFull);
    if (!isLast || !isWorthRepeating) throw error;
  }

  private repeatAfter(step: Promise<unknown>): void {
    step.then(
      () => this.lane.sendBack(this),
      (error: unknown) => this.fail(error),
    );
  }

  private fail(error: unknown): void {
    this.lane.leave(this);
    this.reject(asRedisWould(error));
  }
}

/**
 * Runs a command of the table, after the calls that this client has already made on its keys. It rejects as
 * Redis would, or with a KeyshardError for what Redis has no word for. Arguments that are not `ready` yet keep
 * the call's place; `args` then holds at least its keys.
 */
export function submit(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  resolve: (reply: Reply, shape: Shape) => void,
  reject: (error: unknown) => void,
  ready?: Promise<Bytes[]>,
): void {
  const command = COMMANDS.get(name)!;
  collectorOf(caller.connection).noteCall(args[0] ?? []);
  let call: Call | undefined;
  try {
    if (!ready) call = prepare(caller, name, args, command);
  } catch (error) {
    return reject(error);
  }
  const later = ready
    ?.then((all) => prepare(caller, name, all))
    .catch((error: Error): Call => ({ shape: 'status', run: () => Promise.reject(error) }));
  const indexes = keyIndexes(command, args);
  if (indexes.length > 1) {
    const manner = command.effect === 'read' ? READ : WRITE;
    const manners = new Map(indexes.map((at) => [args[at]!, manner]));
    const run = async (): Promise<Reply> => (call ??= await later!).run();
    return void inTurns(caller.connection, manners, run).then(
      (reply) => resolve(reply, call!.shape),
      (error) => reject(asRedisWould(error)),
    );
  }
  const lane = Lane.of(caller.connection, args[indexes[0]!]!);
  const turn = new KeyCall(lane, command.effect, resolve, reject);
  turn.call = call;
  lane.enter(turn);
  void later?.then((prepared) => {
    turn.call = prepared;
    lane.proceed();
  });
}

export function execute(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  ready?: Promise<Bytes[]>,
): Promise<Reply> {
  return new Promise((resolve, reject) => submit(caller, name, args, resolve, reject, ready));
}
