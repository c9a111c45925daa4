import { encodeRequest } from '../adapters/sockets/resp';
import { peekLayout } from '../collections/layout-cache';
import { EVALS } from '../commands/command-lists';
import { allKeysOf, traitsOf } from '../commands/traits';
import type { Scope } from '../execute/scope';
import type { Bytes } from '../redis/bytes';
import { optionAt, trackingSwitchIn } from '../redis/command-options';
import type { Connection } from '../redis/connection';
import type { CommandWords } from '../redis/transport';

const INVALIDATE = Buffer.from('>2\r\n$10\r\ninvalidate\r\n');

/** Gives the message that has to follow a reply, if any. It is called once that reply has been written. */
export type Postscript = () => Buffer | undefined;

/**
 * Keeps a client's own cache from going stale, once it has sent CLIENT TRACKING ON. Redis reports a change of a sharded
 * key under a shard's name, which the client does not know. So each reply that has read a sharded key is followed by an
 * invalidation of that key, and the client never keeps the reply.
 */
export class Tracking {
  /**
   * `by request` is OPTIN or OPTOUT. CLIENT CACHING then applies to the very next command that Redis gets, and for a
   * key in scope that may be one of keyshard's own. So in that mode every key in scope is invalidated, even a plain
   * one.
   */
  private mode: 'off' | 'on' | 'by request' = 'off';
  /** The keys that an open transaction has read. Their values come with its EXEC. */
  private readInTransaction: Bytes[] | undefined;
  private invalidationsSeen = 0;

  constructor(
    private readonly connection: Connection,
    private readonly scope: Scope,
  ) {}

  /** For a message from Redis. */
  noteMessage(message: Buffer): void {
    if (message.subarray(0, INVALIDATE.length).equals(INVALIDATE)) this.invalidationsSeen++;
  }

  /** Call it for each command in turn. */
  postscriptFor(command: CommandWords): Postscript | undefined {
    this.follow(command);
    if (this.mode === 'off') return undefined;
    const keys = this.keysInReplyTo(command);
    if (keys.length === 0) return undefined;
    const { invalidationsSeen } = this;
    const untrackedBefore = new Set(keys.filter((key) => this.isUntracked(key)));
    return () => {
      // Redis's invalidations go out at once, while a reply may be held. One that has come since this command may have
      // overtaken its reply.
      const mayBeOvertaken = this.invalidationsSeen !== invalidationsSeen;
      const stale = keys.filter((key) => mayBeOvertaken || untrackedBefore.has(key) || this.isUntracked(key));
      return stale.length > 0 ? Buffer.concat([INVALIDATE, encodeRequest(stale)]) : undefined;
    };
  }

  /**
   * Follows the tracking mode and the open transaction. A spare invalidation does no harm, so an ON counts even if it
   * fails. An OFF counts only outside a transaction, since a transaction may be discarded.
   */
  private follow(command: CommandWords): void {
    const { name, args } = command;
    const switched = trackingSwitchIn(command);
    if (name === 'RESET' || (switched === 'OFF' && !this.readInTransaction)) this.mode = 'off';
    if (name === 'MULTI') this.readInTransaction ??= [];
    if (name === 'DISCARD' || name === 'RESET') this.readInTransaction = undefined;
    if (name === 'EXEC' && this.mode === 'off') this.readInTransaction = undefined;
    if (switched !== 'ON') return;
    const options = args.map((_, at) => optionAt(args, at));
    if (options.includes('OPTIN') || options.includes('OPTOUT')) this.mode = 'by request';
    else if (this.mode === 'off' && !options.includes('REDIRECT')) this.mode = 'on';
  }

  private keysInReplyTo(command: CommandWords): Bytes[] {
    const { name } = command;
    const { readInTransaction } = this;
    if (name === 'EXEC') {
      this.readInTransaction = undefined;
      return [...new Set(readInTransaction)];
    }
    const keys = traitsOf(name).writes && !EVALS.has(name) ? [] : allKeysOf(command);
    if (!readInTransaction) return keys;
    for (const key of keys) readInTransaction.push(key);
    return [];
  }

  private isUntracked(key: Bytes): boolean {
    return (
      this.scope.includes(key) && (this.mode === 'by request' || peekLayout(this.connection, key) !== null)
    );
  }
}
