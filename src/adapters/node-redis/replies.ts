import { type Bytes, toBuffer, toBytes, toText } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import { buildReply, numberOfScore, type Reply, type ReplyBuilder, type Shape } from '../../redis/replies';
import type { RawReplies } from '../../redis/transport';
import type { CommandOptions, TypeMapping } from './internals';
import { ErrorFromRedis, type Link } from './link';

// In node-redis each call can have a type mapping of its own. So a reply takes its last form only as it answers a call.

const kindOf = (firstByte: string): number => firstByte.charCodeAt(0);
const TEXT = kindOf('$');
const STATUS = kindOf('+');
const VERBATIM = kindOf('=');
const INTEGER = kindOf(':');
const DOUBLE = kindOf(',');
const MAP = kindOf('%');
const SET = kindOf('~');

/** For keyshard's own commands: one that loses no byte and no digit. See `ownReply`. */
export const OWN_MAPPING: TypeMapping = {
  [TEXT]: Buffer,
  [STATUS]: Buffer,
  [VERBATIM]: Buffer,
  [INTEGER]: String,
  [DOUBLE]: String,
  [MAP]: Array,
};

const TEXTS_AS_BUFFERS: TypeMapping = { [TEXT]: Buffer, [STATUS]: String };

const WITH_EXACT_NUMBERS: TypeMapping = { ...TEXTS_AS_BUFFERS, [INTEGER]: String, [DOUBLE]: String };

const readableMappings = new WeakMap<TypeMapping, TypeMapping>();

/**
 * For a reply that keyshard may read before it answers `call` with it. Texts, and only texts, are Buffers. With no
 * call, keyshard makes its answer anew, and must not have lost a digit.
 */
export function readableMapping(call: CommandOptions | undefined): TypeMapping {
  if (!call) return WITH_EXACT_NUMBERS;
  const { typeMapping } = call;
  if (!typeMapping) return TEXTS_AS_BUFFERS;
  let readable = readableMappings.get(typeMapping);
  if (!readable) {
    readable = { ...typeMapping, ...TEXTS_AS_BUFFERS };
    readableMappings.set(typeMapping, readable);
  }
  return readable;
}

export function hasStringNumbers(mapping: TypeMapping | undefined): boolean {
  return mapping?.[INTEGER] === String;
}

/** Of a reply under OWN_MAPPING. A number stays text unless it is an integer that a number holds exactly. */
export function ownReply(reply: unknown, link: Link): unknown {
  if (reply instanceof Buffer) return reply.toString('latin1');
  if (Array.isArray(reply)) return reply.map((item) => ownReply(item, link));
  if (typeof reply !== 'string') return reply instanceof Error ? link.failureOf(reply) : reply;
  const number = Number(reply);
  return Number.isSafeInteger(number) && reply !== '-0' ? number : reply;
}

/** The errors in a reply under a `readableMapping`, such as those of a transaction's commands, become keyshard's. */
export function withOwnErrors(reply: unknown, link: Link): unknown {
  if (!Array.isArray(reply)) return reply;
  return reply.map((item: unknown) => (item instanceof Error ? link.failureOf(item) : item));
}

/** A reply that keyshard has put together. */
class Composed {
  constructor(
    readonly reply: Reply,
    readonly shape: Shape,
  ) {}
}

/** A raw reply is one that came under a `readableMapping`, a Composed, or a list of those. */
export const NODE_REDIS_REPLIES: RawReplies<unknown> = {
  encode: (reply, shape) => new Composed(reply, shape),

  decode(raw) {
    if (raw instanceof Composed) return raw.reply;
    if (Array.isArray(raw) || raw instanceof Set) return Array.from(raw, (item) => this.decode(item));
    return raw instanceof Buffer ? toBytes(raw) : (raw as Reply);
  },

  startsWith: (raw, start) => raw instanceof Buffer && raw.toString('latin1', 0, start.length) === start,
  list: (items) => items,
  itemsOf: (raw) => raw as unknown[] | null,
};

function entriesOf(flat: unknown[]): [string, unknown][] {
  return Array.from({ length: flat.length / 2 }, (_, at) => [String(flat[2 * at]), flat[2 * at + 1]]);
}

function mapAs(type: unknown, flat: unknown[], { mapPrototype }: Link): unknown {
  if (type === Array) return flat;
  if (type === Map) return new Map(entriesOf(flat));
  return Object.setPrototypeOf(Object.fromEntries(entriesOf(flat)), mapPrototype);
}

/** Makes values as node-redis's decoder does under `mapping`. */
function builderFor(mapping: TypeMapping, link: Link): ReplyBuilder<unknown> {
  const textAs = (type: unknown): ((text: Bytes) => unknown) => (type === Buffer ? toBuffer : toText);
  return {
    nil: () => null,
    text: textAs(mapping[TEXT]),
    status: textAs(mapping[STATUS]),
    integer: hasStringNumbers(mapping) ? String : Number,
    double: mapping[DOUBLE] === String ? String : numberOfScore,
    list: (items) => items,
    set: (items) => (mapping[SET] === Set ? new Set(items) : items),
    map: (flat) => mapAs(mapping[MAP], flat, link),
  };
}

/** An error in Redis's words gets node-redis's class for those. */
export function errorForApplication(error: Error, link: Link): Error {
  if (error instanceof ErrorFromRedis) return error.original;
  if (!(error instanceof CommandError)) return error;
  const replyError = new link.ReplyError(error.message);
  return 'code' in error ? Object.assign(replyError, { code: error.code }) : replyError;
}

/** What the application would have got from the server for a call with this mapping. */
export function forApplication(raw: unknown, mapping: TypeMapping | undefined, link: Link): unknown {
  if (typeof raw === 'string') {
    // Under some mappings numbers are strings too.
    const isStatusAsBuffer = mapping?.[STATUS] === Buffer && Number.isNaN(numberOfScore(raw));
    return isStatusAsBuffer ? Buffer.from(raw) : raw;
  }
  if (typeof raw !== 'object' || raw === null) return raw;
  if (raw instanceof Buffer) return mapping?.[TEXT] === Buffer ? raw : raw.toString();
  if (raw instanceof Composed) {
    return buildReply(raw.reply, raw.shape, link.protocol, builderFor(mapping ?? {}, link));
  }
  if (raw instanceof Error) return errorForApplication(raw, link);
  return withItemsChanged(raw, (item) => forApplication(item, mapping, link));
}

/** Of a list, a set or a map, in any of the forms that a mapping gives those. */
function withItemsChanged(container: object, change: (item: unknown) => unknown): unknown {
  if (Array.isArray(container)) return container.map(change);
  if (container instanceof Set) return new Set(Array.from(container, change));
  if (container instanceof Map) {
    return new Map(Array.from(container, ([name, value]) => [name, change(value)]));
  }
  // A verbatim string.
  if (container instanceof String) return container;
  const fields = container as Record<string, unknown>;
  for (const name of Object.keys(fields)) fields[name] = change(fields[name]);
  return fields;
}
