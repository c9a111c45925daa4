import type { Attempt, Collection } from '../collections/collection';
import { type FieldRequest, fieldSender } from '../collections/fields';
import type { Whereabouts } from '../collections/layout-cache';
import type { Effect, FieldCommand } from '../collections/placement';
import { bytesOf } from '../collections/read-all';
import type { CollectionType } from '../protocol/collection-types';
import { collectorOf } from '../protocol/collector/collector';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Reply, Shape } from '../redis/replies';
import type { ReadMemory } from '../redis/transport';
import { type Call, collectionAt, type Command, type Direct, type Staging } from './command';
import { normalized } from './replies';
import { fieldStaging } from './staging';

// Calls that name the fields they work on, such as HGET, SADD and ZADD. Each field goes to its own shard.

/** A command on one field. `fieldAt` is where that is among the arguments. */
export function onField(type: CollectionType, arity: number, shape: Shape, use: Use, fieldAt = 1): Command {
  return {
    arity,
    effect: effectOf(use),
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, type);
      return new FieldCall(key, fieldCommand(name, use), shape, args[fieldAt]!, args.slice(1));
    },
  };
}

/** The same command, which first checks the increment at `index`. Redis too checks that before the key's type. */
export function withIncrement(command: Command, index: number, check: (text: Bytes) => unknown): Command {
  return {
    ...command,
    prepare(args, caller, name) {
      check(args[index]!);
      return command.prepare(args, caller, name);
    },
  };
}

/** A command whose every argument after the key is a field. */
export function onEachField(
  type: CollectionType,
  shape: 'integer' | 'integers' | 'texts' | 'scores' | 'positions',
  use: Use,
  arity = -3,
): Command {
  return {
    arity,
    effect: effectOf(use),
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, type);
      const command = fieldCommand(name, use);
      const fields = args.slice(1);
      if (fields.length === 1) return new FieldCall(key, command, shape, fields[0]!, fields);
      return manyFields(key, command, shape, fields, { fields }, caller.limit.memory);
    },
  };
}

/**
 * What a command does with its fields. A write may 'grow' the key or only 'shrink' it. A read is given as the
 * function that makes its reply from the fields' values, for when they have to be looked up in several places. A read
 * whose reply cannot be made from the values, such as GEOPOS, is given as 'read'.
 */
type Use = Effect | ((values: (Bytes | null)[]) => unknown);

function effectOf(use: Use): Effect {
  return typeof use === 'string' ? use : 'read';
}

function fieldCommand(name: Keyword, use: Use): FieldCommand {
  return typeof use === 'string' ? { name, effect: use } : { name, effect: 'read', replyFrom: use };
}

/**
 * A call on one field. It is one command on a key at rest, and atomic during a move too. Being the commonest call,
 * it serves as its own `Direct`, which saves making a second object. `args` is all that follows the key.
 */
class FieldCall implements Call, Direct {
  constructor(
    readonly key: Collection,
    private readonly command: FieldCommand,
    readonly shape: Shape,
    private readonly field: Bytes,
    private readonly args: Bytes[],
  ) {}

  get direct(): Direct {
    return this;
  }

  get staging(): Staging {
    return fieldStaging(this.key, this.command, this.shape, {
      fields: [this.field],
      argsFor: () => this.args,
    });
  }

  get mayEmpty(): boolean {
    return this.command.effect === 'shrink';
  }

  worksAt(): boolean {
    return true;
  }

  send(whereabouts: Whereabouts): Promise<unknown> {
    return this.key.placementIn(whereabouts).apply(this.command, [this.field], this.args);
  }

  async run(): Promise<Reply> {
    const reply = await this.key.follow(this.command.effect, (whereabouts) => this.send(whereabouts));
    return normalized(this.shape, reply);
  }
}

/**
 * A call on several fields. Those that go to the same shards are sent together, up to the size of a batch, and only
 * each such batch is atomic. `args` is all that follows the key.
 */
function manyFields(
  key: Collection,
  command: FieldCommand,
  shape: Shape,
  args: Bytes[],
  request: Omit<FieldRequest<unknown>, 'onReply'>,
  memory?: ReadMemory,
): Call {
  const { fields } = request;
  const isOneBatch = fields.length <= BATCH_ELEMENTS && bytesOf(args) <= BATCH_BYTES;

  // The batches' replies add up to a list with an item for each field, or to a count.
  const items: unknown[] = [];
  let total = 0;
  let bytes = 0;
  const onReply = (reply: unknown, indexes: number[]): void => {
    if (Array.isArray(reply)) {
      for (let at = 0; at < indexes.length; at++) items[indexes[at]!] = reply[at];
      if (shape !== 'texts' || !memory) return;
      bytes += bytesOf(reply as (Bytes | null)[]);
      memory.take(fields.length, bytes);
    } else {
      total += Number(reply);
    }
  };
  const wholeReply = (): unknown => {
    if (shape === 'status') return 'OK';
    if (shape === 'boolean') return Math.min(total, 1);
    return shape === 'integer' ? total : items;
  };

  // The sender remembers which fields were applied, so once there is one, every later attempt must use it.
  let sender: Attempt<unknown> | undefined;
  const send = (whereabouts: Whereabouts): Promise<unknown> => {
    const placement = key.placementIn(whereabouts);
    if (isOneBatch && placement.isPlain && !sender) return placement.apply(command, fields, args);
    sender ??= fieldSender(command, { ...request, onReply });
    return sender(placement).then(wholeReply);
  };
  const sendAll = (): Promise<unknown> => key.follow(command.effect, send);
  return {
    shape,
    get staging() {
      return fieldStaging(key, command, shape, request);
    },
    run: async () => normalized(shape, await collectorOf(key.connection).withRoom(sendAll)),
    direct: isOneBatch
      ? { key, mayEmpty: command.effect === 'shrink', isCompound: true, worksAt: () => true, send }
      : undefined,
    get needsBatches() {
      return !isOneBatch || sender !== undefined;
    },
  };
}

/** How a command lists its fields, each in a *group* with what goes with it, such as its value. */
export interface FieldList {
  readonly items: Bytes[];
  /** How many items a group has, and which of them is the field: the first in HSET, and the second in ZADD. */
  readonly width: number;
  readonly fieldAt: number;
  /** All that follows the key, in a command on the groups that make up `items`. */
  argsAround(items: Bytes[]): Bytes[];
}

/** A call whose fields come with other arguments, such as values or options. */
export function onFieldList(key: Collection, command: FieldCommand, shape: Shape, list: FieldList): Call {
  const { items, width, fieldAt } = list;
  const args = list.argsAround(items);
  if (items.length === width) return new FieldCall(key, command, shape, items[fieldAt]!, args);

  const column = (at: number): Bytes[] => items.filter((_, index) => index % width === at);
  const values = width > 1 ? column(width - 1 - fieldAt) : undefined;
  const argsFor = (groups: number[]): Bytes[] => {
    const batch: Bytes[] = [];
    for (const group of groups) for (let at = 0; at < width; at++) batch.push(items[group * width + at]!);
    return list.argsAround(batch);
  };
  return manyFields(key, command, shape, args, { fields: column(fieldAt), values, argsFor });
}

/** A write whose groups go on to the end, as those of HSET and ZADD do. `args` starts with the key. */
export function onGroups(
  key: Collection,
  name: Keyword,
  shape: Shape,
  args: Bytes[],
  { firstAt, width, fieldAt }: { firstAt: number; width: number; fieldAt: number },
): Call {
  const argsAround = (items: Bytes[]): Bytes[] =>
    firstAt === 1 ? items : args.slice(1, firstAt).concat(items);
  return onFieldList(key, { name, effect: 'grow' }, shape, {
    items: args.slice(firstAt),
    width,
    fieldAt,
    argsAround,
  });
}
