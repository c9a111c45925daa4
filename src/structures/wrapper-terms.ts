import { invalidArgument, optionalBoolean, wholeNumber } from '../arguments';
import type { Creation } from '../collections/creation';
import type { ReadLimit } from '../collections/read-all';
import type { Caller } from '../commands/command';
import { WRONG_TYPE } from '../commands/parsing';
import { COMMANDS } from '../commands/table';
import { KeyshardError } from '../errors';
import type { EvictionOptions } from '../layout/eviction';
import { MAX_SHARDS } from '../layout/routing';
import type { CollectionType } from '../protocol/collection-types';
import { formatBytes, formatCount } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { CommandError, ErrorInScript, explain, isReplyError } from '../redis/failures';
import { quoted } from '../redis/quoting';

export interface ShardedOptions extends EvictionOptions {
  /** The shard count for a key that does not exist yet, up to 65,536. Default 1, a plain key. */
  shards?: number;
  /** With `shards`: keep them in one slot, so that every call is atomic. Default true on one server, and false on a cluster. */
  together?: boolean;
  /** The most elements that one call may return. Default 100,000. */
  maxReadElements?: number;
  /** The most bytes that one call may return. Default 64,000,000. */
  maxReadBytes?: number;
  /** How long a rename waits for a move to end. Default 5,000. */
  moveWaitMs?: number;
}

/** An option that is a whole number, or Infinity for no limit. */
function limitOption(name: string, value: number | undefined, fallback: number): number {
  return value === Infinity ? value : wholeNumber(name, value ?? fallback, 0);
}

/** What a typed wrapper adds to the command table: its options, and errors that have a code and name the key. */
export class WrapperTerms implements Caller {
  readonly moveWaitMs: number;
  private readonly maxElements: number;
  private readonly maxBytes: number;
  private readonly creation: Creation | undefined;

  constructor(
    readonly connection: Connection,
    private readonly key: Bytes,
    readonly onlyType: CollectionType,
    options: ShardedOptions,
  ) {
    const { cache, assumeNoEviction } = options;
    const shards = wholeNumber('shards', options.shards ?? 1, 1, MAX_SHARDS);
    const together = optionalBoolean('together', options.together);
    this.creation = shards > 1 ? { shards, together, cache, assumeNoEviction } : undefined;
    this.maxElements = limitOption('maxReadElements', options.maxReadElements, 100_000);
    this.maxBytes = limitOption('maxReadBytes', options.maxReadBytes, 64_000_000);
    this.moveWaitMs = limitOption('moveWaitMs', options.moveWaitMs, 5000);
  }

  readonly limit: ReadLimit = (elements, bytes) => {
    if (bytes > this.maxBytes) throw this.tooLarge(formatBytes(this.maxBytes), 'maxReadBytes');
    if (elements > this.maxElements) {
      throw this.tooLarge(`${formatCount(this.maxElements)} elements`, 'maxReadElements');
    }
  };

  /** The option `shards` applies to the wrapper's own key, and not to others that a command names. */
  creationFor(key: Bytes): Creation | undefined {
    return key === this.key ? this.creation : undefined;
  }

  explain(name: Keyword, error: unknown): unknown {
    const call = `${name.toLowerCase()} on ${quoted(this.key)}`;
    const isRejectedByClient = error instanceof CommandError && !(error instanceof ErrorInScript);
    if (isRejectedByClient) return error.cause ?? invalidArgument(`${error.message} (${call})`);
    if (isReplyError(error, 'WRONGTYPE')) {
      return new KeyshardError('WRONG_TYPE', `${WRONG_TYPE} (${call}). Check the names of the keys.`, {
        cause: error,
      });
    }
    const isRead = COMMANDS.get(name)!.effect === 'read';
    return explain(error, this.key, isRead ? 'read' : 'write');
  }

  private tooLarge(amount: string, option: string): KeyshardError {
    return new KeyshardError(
      'TOO_LARGE',
      `This call would read more than ${amount} of ${quoted(this.key)}. Iterate over it instead, or raise ${option}.`,
    );
  }
}
