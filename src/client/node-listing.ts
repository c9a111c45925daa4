import { LISTS_KEYS } from '../commands/command-lists';
import { listKeysAsPlain } from '../execute/key-listing';
import type { Session } from '../execute/session';
import { passThrough } from '../redis/pass-through';
import type { CommandWords, Interceptor, Relay, Request } from '../redis/transport';

/**
 * Intercepts the client of one node of a cluster, which is where an application lists keys. It handles SCAN, KEYS and
 * RANDOMKEY, and lets every other command pass.
 */
export class NodeListing<Raw> implements Interceptor<Raw> {
  constructor(
    private readonly session: Session<Raw>,
    private readonly node: Relay<Raw>,
  ) {}

  letsPass({ name }: CommandWords): boolean {
    return !LISTS_KEYS.has(name);
  }

  /** A transaction has to reach the server as it is. */
  letsAllPass(commands: readonly CommandWords[]): boolean {
    return (
      commands.some(({ name }) => name === 'MULTI') || commands.every((command) => this.letsPass(command))
    );
  }

  take(request: Request<Raw>): void {
    if (this.letsPass(request)) {
      void passThrough(request);
      return;
    }
    const answer = (reply: Raw | Error): void => request.answer(reply);
    listKeysAsPlain(this.session, request, this.node).then(answer, answer);
  }

  takeAll(requests: readonly Request<Raw>[]): void {
    for (const request of requests) this.take(request);
  }

  whenIdle(step: () => void): void {
    step();
  }
}
