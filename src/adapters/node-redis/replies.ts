import { type Bytes, toBuffer, toBytes, toText } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import {
  buildReply,
  entriesOf,
  numberOfScore,
  type Reply,
  type ReplyBuilder,
  type Shape,
} from '../../redis/replies';
import type { RawReplies } from '../../redis/transport';
import type { CommandOptions, TypeMapping } from './internals';
import { ErrorFromRedis, type Link } from './link';

// In node-redis each call can have a type mapping of its own. So a reply gets its final types only when it answers a
// call.

const kindOf = (firstByte: string): number => firstByte.charCodeAt(0);
const TEXT = kindOf('$');
const STATUS = kindOf('+');
const VERBATIM = kindOf('=');
const INTEGER = kindOf(':');
const DOUBLE = kindOf(',');
const MAP = kindOf('%');
const SET = kindOf('~');

/** The mapping for keyshard's own commands. It loses no byte, and a score stays as Redis wrote it. See `ownReply`. */
const OWN_MAPPING: TypeMapping = {
  [TEXT]: Buffer,
  [STATUS]: Buffer,
  [VERBATIM]: Buffer,
  [DOUBLE]: String,
  [MAP]: Array,
};
const OWN_WITH_EXACT_INTEGERS: TypeMapping = { ...OWN_MAPPING, [INTEGER]: String };

/**
 * Commands that can reply with an integer past 2^53. The integer is read as text, since the application may have asked
 * for every digit.
 */
const MAY_GIVE_A_HUGE_INTEGER = new Set(['HINCRBY', 'TTL', 'PTTL', 'EXPIRETIME', 'PEXPIRETIME']);

export function ownMappingFor(name: string): TypeMapping {
  return MAY_GIVE_A_HUGE_INTEGER.has(name) ? OWN_WITH_EXACT_INTEGERS : OWN_MAPPING;
}

/** Maps are read as Maps. In a plain object, node-redis would make the Buffer of a field called `__proto__` its prototype. */
const READABLE: TypeMapping = { [TEXT]: Buffer, [STATUS]: String, [MAP]: Map };
const READABLE_AND_EXACT: TypeMapping = { ...READABLE, [INTEGER]: String, [DOUBLE]: String };

const readableMappings = new WeakMap<TypeMapping, TypeMapping>();

/**
 * The mapping for a reply that keyshard may have to read before the application gets it. It is that of the application's
 * `call`, except that texts come as Buffers, which lose no byte. `forApplication` then gives them the call's own type.
 * A command that stands for no call also gets its numbers as text, so that no digit is lost.
 */
export function readableMapping(call: CommandOptions | undefined): TypeMapping {
  if (!call) return READABLE_AND_EXACT;
  const { typeMapping } = call;
  if (!typeMapping) return READABLE;
  let readable = readableMappings.get(typeMapping);
  if (!readable) {
    readable = { ...typeMapping, ...READABLE, [MAP]: typeMapping[MAP] === Array ? Array : Map };
    readableMappings.set(typeMapping, readable);
  }
  return readable;
}

export function hasStringNumbers(mapping: TypeMapping | undefined): boolean {
  return mapping?.[INTEGER] === String;
}

/** Converts the reply to one of keyshard's own commands: texts become Bytes, and errors become keyshard's. */
export function ownReply(reply: unknown, link: Link): unknown {
  if (reply instanceof Buffer) return reply.toString('latin1');
  if (Array.isArray(reply)) return reply.map((item) => ownReply(item, link));
  return reply instanceof Error ? link.failureOf(reply) : reply;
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

function mapAs(type: unknown, entries: [string, unknown][], { mapPrototype }: Link): unknown {
  return type === Map ? new Map(entries) : Object.setPrototypeOf(Object.fromEntries(entries), mapPrototype);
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
    map: (flat) => (mapping[MAP] === Array ? flat : mapAs(mapping[MAP], entriesOf(flat), link)),
  };
}

/**
 * Gives an error from Redis, or a CommandError, node-redis's own class for Redis's errors. Any other stays as it is.
 */
export function errorForApplication(error: Error, link: Link): Error {
  if (error instanceof ErrorFromRedis) return error.original;
  if (!(error instanceof CommandError)) return error;
  const replyError = new link.ReplyError(error.message);
  return 'code' in error ? Object.assign(replyError, { code: error.code }) : replyError;
}

/** Whether a string in a reply is a status, such as OK. Under some mappings it may be a number instead. */
function isStatus(text: string, mapping: TypeMapping): boolean {
  const hasNumbersAsText = mapping[INTEGER] === String || mapping[DOUBLE] === String;
  return !hasNumbersAsText || Number.isNaN(numberOfScore(text));
}

/** What the application would have got from the server for a call with this mapping. */
export function forApplication(raw: unknown, mapping: TypeMapping, link: Link): unknown {
  if (raw instanceof Buffer) return mapping[TEXT] === Buffer ? raw : raw.toString();
  if (raw instanceof Composed) {
    return buildReply(raw.reply, raw.shape, link.protocol, builderFor(mapping, link));
  }
  if (typeof raw === 'string') {
    return mapping[STATUS] === Buffer && isStatus(raw, mapping) ? Buffer.from(raw) : raw;
  }
  if (raw instanceof Error) return errorForApplication(raw, link);
  const ofItem = (item: unknown): unknown => forApplication(item, mapping, link);
  if (Array.isArray(raw)) return raw.map(ofItem);
  if (raw instanceof Set) return new Set(Array.from(raw, ofItem));
  if (!(raw instanceof Map)) return raw;
  const entries = Array.from(raw as Map<string, unknown>, ([name, value]): [string, unknown] => [
    name,
    ofItem(value),
  ]);
  return mapAs(mapping[MAP], entries, link);
}
