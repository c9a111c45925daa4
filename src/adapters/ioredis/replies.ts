import { ReplyError } from 'redis-errors';
import { CommandError } from '../../redis/failures';
import {
  buildReply,
  entriesOf,
  numberOfScore,
  type Reply,
  type ReplyBuilder,
  type Shape,
} from '../../redis/replies';
import { toBuffer, toBytes } from '../../redis/bytes';
import type { RawReplies } from '../../redis/transport';
import type { ReplyContext } from './internals';

/** Turns a CommandError into ioredis's own class for Redis's errors. Any other error stays as it is. */
export function asReplyError(error: Error): Error {
  if (!(error instanceof CommandError)) return error;
  const replyError = new ReplyError(error.message);
  return 'code' in error ? Object.assign(replyError, { code: error.code }) : replyError;
}

function objectOf(flat: unknown[]): unknown {
  return Object.fromEntries(entriesOf(flat));
}

/** Replies as ioredis's parser gives them, before a command's own transformation. */
export class IoredisReplies implements RawReplies<unknown> {
  /** One for each value of ioredis's `replyMapping`. */
  private readonly legacy: ReplyBuilder<unknown>;
  private readonly resp3: ReplyBuilder<unknown>;

  constructor(
    stringNumbers: boolean,
    private readonly currentContext: () => ReplyContext,
  ) {
    this.legacy = {
      nil: () => null,
      text: toBuffer,
      status: toBuffer,
      integer: stringNumbers ? String : Number,
      double: toBuffer,
      list: (items) => items,
      set: (items) => items,
      map: (items) => items,
    };
    this.resp3 = { ...this.legacy, map: objectOf, double: stringNumbers ? String : numberOfScore };
  }

  encode(reply: Reply, shape: Shape): unknown {
    if (typeof reply === 'number') return this.legacy.integer(reply);
    const { protocol = 2, replyMapping } = this.currentContext();
    return buildReply(reply, shape, protocol, replyMapping === 'resp3' ? this.resp3 : this.legacy);
  }

  decode(raw: unknown): Reply {
    if (Array.isArray(raw)) return raw.map((item) => this.decode(item));
    return Buffer.isBuffer(raw) ? toBytes(raw) : (raw as Reply);
  }

  startsWith(raw: unknown, start: string): boolean {
    if (!Buffer.isBuffer(raw) || raw[0] !== start.charCodeAt(0)) return false;
    return raw.toString('latin1', 0, start.length) === start;
  }

  list(items: unknown[] | null): unknown {
    return items && items.map((item) => (item instanceof Error ? asReplyError(item) : item));
  }

  itemsOf(raw: unknown): unknown[] | null {
    return raw as unknown[] | null;
  }
}
