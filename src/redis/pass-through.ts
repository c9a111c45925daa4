import type { Request } from './transport';

/** Sends a command as it is, and answers it. It gives a promise if later commands must wait for that, as they may for a SELECT. */
export function passThrough<Raw>(request: Request<Raw>): Promise<void> | undefined {
  if (request.forward) return request.forward();
  const answer = (reply: Raw | Error): void => request.answer(reply);
  request.send().then(answer, answer);
  return undefined;
}
