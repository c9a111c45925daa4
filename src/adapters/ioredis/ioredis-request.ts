import type { Keyword } from '../../redis/command';
import type { Words } from '../../redis/command-options';
import { isReplyError } from '../../redis/failures';
import { keywordOf, type Survival, survivingSpelling } from '../../redis/spelling';
import type { Request } from '../../redis/transport';
import type { Command } from './internals';
import type { IoredisOutgoing, IoredisTransport } from './ioredis-transport';
import { asReplyError } from './replies';
import { startTimeout } from './timeouts';

/** A command of the application's that keyshard has taken over. Its timeout and its span begin here. */
export class IoredisRequest implements Request<unknown>, IoredisOutgoing {
  readonly name: Keyword;
  readonly args: Words;
  readonly isForwarded = true;
  private survival: Survival | undefined = undefined;
  private isAnswered = false;
  private lastSent: Command | undefined = undefined;

  constructor(
    private readonly transport: IoredisTransport,
    private readonly command: Command,
  ) {
    this.name = keywordOf(command.name);
    this.args = command.args as Words;
    const { client, settings, tracing } = transport;
    if (settings.commandTimeout !== undefined) startTimeout(client, command, settings.commandTimeout);
    if (tracing.isOn) tracing.show(command);
  }

  markSurviving(survival: Survival): void {
    this.survival = survival;
  }

  makeCommand(): Command {
    const { transport, command } = this;
    const spelling = this.survival ? survivingSpelling(command.name, this.survival) : command.name;
    this.lastSent = new transport.classes.Forwarded(transport, command, spelling);
    return this.lastSent;
  }

  send(): Promise<unknown> {
    return this.transport.dispatch(this.makeCommand());
  }

  answer(reply: unknown): void {
    if (this.isAnswered) return;
    this.isAnswered = true;
    const { command } = this;
    if (!(reply instanceof Error)) {
      command.setReplyContext?.(this.transport.currentContext);
      command.resolve(reply);
      return;
    }
    const error = asReplyError(reply);
    // A script from `defineCommand` learns from a rejection that it must be sent whole again. Inside keyshard's
    // transaction, the NOSCRIPT has not rejected the command that was sent, so that is done here.
    if (isReplyError(error, 'NOSCRIPT')) this.lastSent?.reject(error);
    if (isReplyError(error)) Object.assign(error, { command: { name: command.name, args: command.args } });
    command.reject(error);
  }
}
