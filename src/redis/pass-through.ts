import type { Request } from './transport';

/**
 * Sends a request unchanged, and answers it with the reply. If later commands must wait for that reply, as they may
 * after a SELECT, it returns a promise to wait on.
 */
export function passThrough<Raw>(request: Request<Raw>): Promise<void> | undefined {
  if (request.forward) return request.forward();
  const answer = (reply: Raw | Error): void => request.answer(reply);
  request.send().then(answer, answer);
  return undefined;
}
