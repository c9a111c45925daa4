import { noteCommandFailure } from '../../redis/failures';
import type { Receiver } from './link';
import { orError } from './resp';

export function asItIs(frame: Buffer): Buffer {
  return frame;
}

/** A receiver that settles a promise: with what `read` makes of the reply, or with its error. */
export class Settling<Result> implements Receiver {
  next: Receiver | undefined = undefined;

  constructor(
    private readonly read: (frame: Buffer) => Result,
    private readonly resolve: (result: Result) => void,
    private readonly reject: (error: unknown) => void,
  ) {}

  onReply(frame: Buffer): void {
    const reply = orError(frame);
    if (reply instanceof Error) {
      this.reject(reply);
      return;
    }
    try {
      this.resolve(this.read(reply));
    } catch (error) {
      // A value may be longer than a string can be.
      this.reject(error);
    }
  }

  onLoss(error: Error): void {
    noteCommandFailure(error);
    this.reject(error);
  }
}
