import { allKeysOf, traitsOf } from '../../commands/traits';
import type { Bytes } from '../../redis/bytes';
import type { CommandWords, Outgoing, Request } from '../../redis/transport';
import { listingScript, withoutOwnKeys } from '../key-listing';
import { isPatternSort, sortResult, sortScript } from '../pattern-sorts';
import { ScriptCall } from '../scripts/script-call';
import { type Session, statusReply } from '../session';

function listsKeys({ name }: CommandWords): boolean {
  return name === 'SCAN' || name === 'KEYS';
}

/** A whole transaction of the application's, and how it is answered. */
export class Transaction<Raw> {
  /** Its sorts that may read keys in scope. Each is sent as a script. */
  readonly sorts: ReadonlySet<Request<Raw>>;
  /** Its scripts that list keys, and that the latest attempt has wrapped for that reason alone. */
  private readonly wrapped = new Map<Request<Raw>, ScriptCall<Raw>>();

  constructor(
    private readonly session: Session<Raw>,
    readonly multi: Request<Raw>,
    readonly body: readonly Request<Raw>[],
    readonly exec: Request<Raw>,
  ) {
    this.sorts = new Set(body.filter((request) => isPatternSort(request, session.scope)));
  }

  /**
   * The keys in scope that the user may have no right to write, since no command of the transaction is sure to write
   * them. It gives none for a transaction that only reads. See `GuardRights`.
   */
  keysRead(keys: readonly Bytes[]): Bytes[] {
    const inScope = keys.filter((key) => this.session.scope.includes(key));
    const writes = inScope.length > 0 ? this.body.filter(({ name }) => traitsOf(name).writes) : [];
    if (writes.length === 0) return [];
    // A command on several keys may only read some.
    const keyLists = writes.map(allKeysOf).filter(({ length }) => length === 1);
    const written = new Set(keyLists.flat());
    return inScope.filter((key) => !written.has(key));
  }

  /** Forgets how an earlier attempt was sent, since its keys may have been sharded meanwhile. */
  beginAttempt(): void {
    this.wrapped.clear();
  }

  /** What is sent for one of its commands on keys that are not sharded. */
  outgoingFor(request: Request<Raw>): Outgoing<Raw> {
    const { session } = this;
    if (this.sorts.has(request)) return sortScript(session, request, 'sort in a transaction');
    const call = ScriptCall.ifListing(session, request);
    if (!call) return listingScript(session, request) ?? request;
    this.wrapped.set(request, call);
    return call.outgoingOnPlain();
  }

  /**
   * Answers a transaction that was sent as one command for each of the application's. `replies` are the server's,
   * from MULTI to EXEC.
   */
  answerEach(replies: readonly (Raw | Error)[]): void {
    this.multi.answer(replies[0]!);
    this.body.forEach((request, at) => request.answer(replies[at + 1]!));
    const ofExec = replies.at(-1)!;
    const needsAmending = this.sorts.size > 0 || this.wrapped.size > 0 || this.body.some(listsKeys);
    const mayAmend = needsAmending && !(ofExec instanceof Error);
    const results = mayAmend ? this.session.relay.replies.itemsOf(ofExec) : null;
    if (results) this.finishWith(results);
    else this.finish(ofExec);
  }

  /** For a transaction that ran, with one result for each command. */
  finishWith(results: (Raw | Error)[]): void {
    const { session, body, sorts, wrapped } = this;
    const final = results.map((result, at) => {
      const request = body[at]!;
      if (sorts.has(request)) return sortResult(session, request, result);
      if (wrapped.has(request)) return wrapped.get(request)!.ownReplyIn(result);
      return listsKeys(request) && !(result instanceof Error)
        ? withoutOwnKeys(session.relay, request, result)
        : result;
    });
    this.finish(session.relay.replies.list(final));
  }

  /** Answers EXEC, and every command before it that has had no answer yet. */
  finish(ofExec: Raw | Error): void {
    acceptAll(this.session, this.multi, this.body);
    this.exec.answer(ofExec);
  }
}

/** Answers a MULTI and the commands after it as Redis does when it queues them. */
export function acceptAll<Raw>(
  session: Session<Raw>,
  multi: Request<Raw>,
  body: readonly Request<Raw>[],
): void {
  multi.answer(statusReply(session, 'OK'));
  for (const request of body) request.answer(statusReply(session, 'QUEUED'));
}
